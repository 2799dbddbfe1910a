"""A worker's preStop hook: the leader's last requests still run on this node's GPUs."""

import os
import socket
import sys
import time

leader = os.environ["LWS_LEADER_ADDRESS"]
try:
    while True:
        with socket.create_connection((leader, int(sys.argv[1])), timeout=10) as connection:
            leader = connection.getpeername()[0]  # Its name may go before it does.
        time.sleep(1)
except OSError:
    pass
