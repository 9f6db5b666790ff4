# Sourced by the other scripts. Keeps a virtual environment that fits this machine.
#
#   PYTHON            the interpreter to make it from (default python3)
#   PYRUNTIME_EXTRAS  more extras to install, separated by commas

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")

# cuda12 or cuda13, whichever the driver runs; empty with no GPU.
cuda=
if driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) &&
  [[ $driver =~ ^[0-9]+ ]]; then
  if ((BASH_REMATCH[0] >= 580)); then cuda=cuda13; else cuda=cuda12; fi
fi

# From 2.11 on, torch brings CUDA 13, which a CUDA 12 driver cannot run.
fitting_torch=torch
if [[ $cuda == cuda12 ]]; then fitting_torch='torch<2.11'; fi

require_gpu() {
  [[ $cuda ]] && return
  echo "$0 needs an NVIDIA GPU, and nvidia-smi found none" >&2
  exit 1
}

# One for each, because the two CuPy packages cannot be installed together.
venv=$root/.venv-${cuda:-cpu}
python=$venv/bin/python

# install_project EXTRAS [REQUIREMENT...]: does nothing if this setup.cfg has had them installed.
install_project() {
  local extras stamp wanted
  extras=$(tr -s ', ' '\n' <<<"$cuda,$1,${PYRUNTIME_EXTRAS:-}" | sed '/^$/d' | sort -u | paste -sd,)
  shift
  stamp=$venv/installed-${extras:-base}
  wanted="$root $(cksum <"$root/setup.cfg") $*"
  (
    flock 9 # the ranks of one mpirun all come here at once
    [[ -x $python && -f $stamp && $(<"$stamp") == "$wanted" ]] && exit
    if ! "$python" -m pip --version &>/dev/null; then
      "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "Python 3.11 or newer is needed: name it in the variable PYTHON"
        exit 1
      }
      "${PYTHON:-python3}" -m venv --clear "$venv"
    fi
    echo "Installing pyruntime${extras:+[$extras]} into $venv ..."
    cd "$root"
    "$python" -m pip install --quiet --disable-pip-version-check -e ".${extras:+[$extras]}" "$@"
    echo "$wanted" >"$stamp"
  ) 9<"$root/setup.cfg" >&2
  export PATH=$venv/bin:$PATH
}
