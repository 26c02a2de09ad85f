# Sourced by the suites that run Python. Installs their tools, and builds kvferry's wheel.

KVFERRY_CACHE=${KVFERRY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/kvferry}
tools=$KVFERRY_CACHE/python-tools
export UV_SYSTEM_CERTS=1

if [ ! -x "$tools/bin/uv" ]; then
  if ! python3 -c 'import ensurepip' 2>/dev/null; then
    apt-get update -qq && apt-get install -qq -y python3-venv
  fi
  python3 -m venv "$tools"
  "$tools/bin/pip" install -q uv==0.13.15
fi

# usage: install_into ENVIRONMENT PACKAGE...
install_into() {
  [ -x "$1/bin/python" ] || "$tools/bin/uv" venv -q -p "$tools/bin/python" "$1"
  "$tools/bin/uv" pip install -q -p "$1/bin/python" "${@:2}"
}

install_into "$tools" maturin==1.16.0 mypy==2.5.0 numpy==2.4.6 ruff==0.17.8

# usage: install_vllm [MORE...]
install_vllm() {
  install_into "$KVFERRY_CACHE/vllm" vllm==0.35.0 vllm-router==0.1.17 pytest==9.2.0 "$@"
  # Apart, since every process of vLLM imports Ray if it can. The environment has what else it needs.
  install_into "$KVFERRY_CACHE/vllm" --no-deps --target "$KVFERRY_CACHE/vllm/ray" \
    ray==2.61.0 msgpack==1.2.4
}

# usage: install_sglang [MORE...]
install_sglang() {
  install_into "$KVFERRY_CACHE/sglang" -r tests/sglang/rig/requirements.txt pytest==9.2.0 "$@"
  install_into "$KVFERRY_CACHE/sglang" --no-deps sglang==0.5.23 sglang-router==0.3.2
}

# usage: install_kvferry ENVIRONMENT
# The wheel is a debug build, in the target folder that cargo uses.
install_kvferry() {
  local wheels
  wheels=$(mktemp -d)
  "$tools/bin/maturin" build --quiet --locked --profile dev \
    --interpreter "$tools/bin/python" --auditwheel skip --compression-method stored --out "$wheels"
  install_into "$1" --no-cache --reinstall-package kvferry "$wheels"/*.whl
  rm -r "$wheels"
}

# The stand-in for CUDA's driver, which tests load from KVFERRY_TEST_LIBCUDA.
build_cuda_standin() {
  KVFERRY_TEST_LIBCUDA=$(tests/gpu/standin printenv KVFERRY_TEST_LIBCUDA)
  export KVFERRY_TEST_LIBCUDA
}
