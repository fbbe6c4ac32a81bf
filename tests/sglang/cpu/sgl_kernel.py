"""Stands in for SGLang's compiled kernels, which are for CUDA. On a CPU it imports them, and calls none."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU.")

    return missing
