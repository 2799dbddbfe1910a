#!/usr/bin/env bash
# The steps that the Dockerfile's targets share. Each is a layer, so that a change to Galley's
# source does not install the engine again.
set -euo pipefail

VENV=/opt/galley

uv_install() {
    # The image is read-only at run time, so bytecode is compiled now or at every start.
    "$VENV/bin/uv" pip install --python "$VENV" --no-cache --compile-bytecode "$@"
}

# system [PACKAGE...]. torch.compile and Triton need a compiler and Python's headers at run time.
system() {
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ libnuma1 python3-dev python3-venv "$@"
    rm -rf /var/lib/apt/lists/*
    python3 -m venv "$VENV"
    "$VENV/bin/pip" install --no-cache-dir uv==0.13.15
    groupadd --gid 10001 galley
    useradd --uid 10001 --gid 10001 --home-dir /cache --no-create-home --no-log-init galley
    install --directory --owner galley --group galley /cache
}

# LibreOffice reads Office files. The fonts stand in for those that a document does not embed:
# Arial, Times and Courier; Calibri; Cambria; Chinese, Japanese and Korean; other scripts.
documents() {
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        libreoffice-writer-nogui libreoffice-impress-nogui libreoffice-calc-nogui fontconfig \
        fonts-liberation fonts-crosextra-carlito fonts-crosextra-caladea fonts-wqy-microhei \
        fonts-noto-core
    rm -rf /var/lib/apt/lists/*
}

# engine cpu|gpu
engine() {
    local overrides=()
    [[ $1 == cpu ]] && overrides=(--overrides overrides.txt)
    uv_install --requirements pyproject.toml --extra "$1" "${overrides[@]}"
}

galley() {
    uv_install --no-deps .
}

"$@"
