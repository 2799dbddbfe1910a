"""Trains the network in `server/documents/pixels/letters.py`, on pictures that it draws itself."""
