"""What the name of one of torch's functions tells whoever intercepts it."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: The methods that ask for a tensor's shape, strides or kind, and for nothing in its memory.
QUESTIONS = names(
    """size dim ndimension numel nelement __len__ stride storage_offset is_contiguous get_device
    is_floating_point is_complex is_inference is_conj is_neg"""
)
_ASSIGNMENTS = names(
    """__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__
    __ior__ __ixor__ __ilshift__ __irshift__ __setitem__ __set__ __delete__"""
)


def writes(name: str) -> bool:
    """Whether it changes its first argument."""
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
