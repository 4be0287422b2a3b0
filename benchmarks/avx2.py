"""The option that holds every framework to AVX2, by settings which the processes that are timed inherit."""

import argparse
import os

SETTINGS = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",  # or Numba adds the host's, as it compiles for PyTensor
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    # YNNPACK asks the processor itself, and no setting limits it. Without it XLA's products go to oneDNN.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
}


class _Hold(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None) -> None:
        os.environ.update(SETTINGS)
        namespace.avx2 = True


def add_option(parser: argparse.ArgumentParser) -> None:
    text = "hold every framework to AVX2; for one thread, run under `taskset -c 0`"
    parser.add_argument("--avx2", action=_Hold, nargs=0, default=False, help=text)
