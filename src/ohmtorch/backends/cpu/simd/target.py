"""The CPU that Numba compiles for, and which x86 instruction sets the kernels may use on it."""

from numba.core.registry import cpu_target


def select_x86_features(triple: str, feature_string: str) -> frozenset[str]:
    """Return the enabled features of an x86-64 target, and none for any other architecture.

    LLVM reuses names across architectures: "aes" on ARM does not mean AES-NI.
    """
    if not triple.startswith("x86_64"):
        return frozenset()
    return frozenset(flag[1:] for flag in feature_string.split(",") if flag.startswith("+"))


#: These reflect NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX.
TRIPLE, CPU_NAME, FEATURE_STRING = cpu_target.target_context.codegen().magic_tuple()
X86_FEATURES = select_x86_features(TRIPLE, FEATURE_STRING)
