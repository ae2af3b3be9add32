#!/bin/sh
# Installs the real model servers that the tests start. They get their own environments and
# interpreters, since their pins conflict with pinprick's, and some with each other's.
set -eu

checkout=$(cd "$(dirname "$0")/../.." && pwd)
servers_directory=${PINPRICK_TEST_SERVERS:-$checkout/.venv-servers}

# install_server NAME PYTHON_VERSIONS REQUIREMENT...
install_server() {
    environment=$servers_directory/$1
    python_versions=$2
    shift 2
    if [ -f "$environment/installed" ] && [ "$(cat "$environment/installed")" = "$*" ]; then
        return
    fi
    "$checkout/tools/uv" venv --quiet --clear --no-project --python "$python_versions" "$environment"
    # A server imports few of its modules, so compiling them all would take longer than it saves.
    "$checkout/tools/uv" pip install --quiet --no-compile-bytecode \
        --python "$environment/bin/python" "$@"
    echo "$*" >"$environment/installed"
}

install_server mlserver ">=3.11,<3.13" mlserver==1.7.1 onnxruntime
install_server kserve ">=3.11,<3.13" kserve==0.21.0 onnxruntime
install_server shared ">=3.11,<3.13" mlflow-skinny==3.19.0 gradio==6.34.0 bentoml==1.4.40 onnxruntime
