"""Stands in for SGLang's compiled kernels, which it imports on a CPU but need not call."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"the CPU rig has no kernel {name}")

    return missing
