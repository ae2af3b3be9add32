#!/usr/bin/env bash
# Installs the package without extras into a new virtual environment, and smoke-tests it.
#
#     tools/check_install.sh                     # from a wheel built here
#     tools/check_install.sh "git+file://$PWD"   # or from whatever else pip can install
set -euo pipefail

repository_root=$(cd "$(dirname "$0")/.." && pwd)
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT

cd "$repository_root"
tools/uv venv --quiet "$temp_directory/venv"
if (($# == 0)); then
    tools/uv build --quiet --wheel --out-dir "$temp_directory"
    set -- "$temp_directory"/pinprick-*.whl
fi
tools/uv pip install --quiet --python "$temp_directory/venv" "$@"
PATH=$temp_directory/venv/bin:$PATH
cd "$temp_directory"

python - <<'PYTHON'
import importlib.util, shutil
from pinprick import demo

assert importlib.util.find_spec("torch") is None, "the core must not depend on PyTorch"
for file in (demo.MODEL, demo.IMAGES, demo.MODEL.with_name("NOTICE")):
    shutil.copy(file, ".")
PYTHON

pinprick --version
pinprick demo
pinprick run model.onnx images.npz --eps 32/255 --limit 48 --budget 200 --out run
test -s run/report.html
pinprick verify run model.onnx
pinprick sweep model.onnx images.npz --eps 8/255,32/255 --limit 16 --budget 50 --out sweep \
    --latex sweep.tex --pdf sweep.pdf
pinprick compare run run --fail-on-regression --junit gate.xml
test -s sweep.tex -a -s sweep.pdf -a -s gate.xml

status=0
pinprick run timm:resnet18 images.npz 2>stderr.txt || status=$?
cat stderr.txt
test "$status" -eq 2
grep -qF 'pip install ".[timm]"' stderr.txt

echo "The core install passed. Its environment takes $(du -sm venv | cut -f1) MiB."
