"""Detects uses of memory that has not been filled yet, where they bypass torch's dispatcher.

An extension or another thread can use a tensor's memory directly. For a placeholder, any such use raises. For a
parameter that waits for its contents, the use is detected later, unless it goes through a constant pointer.
"""

import torch

from .._errors import Error, make_error
from .views import View

_EMPTY_VIEW = View(torch.uint8, (0,), (1,), 0)
_CAUSE = "the model's `load_weights` used a tensor's memory directly, before weightlift had read that tensor"
_HINT = 'set {"whole_tensors": true} in --model-loader-extra-config, and please report the model to weightlift'


def placeholder(layout: View, device: torch.device) -> torch.Tensor:
    """A tensor that can be viewed and sliced, but has no memory. Any access to its data raises."""
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, f"{_CAUSE}; {_HINT}")
    return tensor


def allocate(storage: torch.UntypedStorage) -> None:
    """Gives a placeholder's storage its memory."""
    torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    storage.resize_(storage.nbytes())


def mark(storage: torch.UntypedStorage) -> bool:
    """Marks a real storage until anything takes its address, as every write does. Returns whether it was marked.

    The mark is torch's copy-on-write state. With no other owner, taking the address clears it and copies nothing.
    """
    try:
        torch._lazy_clone(_EMPTY_VIEW.on(storage))
    except RuntimeError:
        # torch marks only memory from its ordinary allocators: not pinned or mapped memory, as offloading uses.
        return False
    return True


def unmark(storage: torch.UntypedStorage) -> bool:
    """Clears the mark, and returns whether it was still set, which means that nothing has taken the address."""
    was_marked: bool = torch._C._is_cow_tensor(_EMPTY_VIEW.on(storage))
    storage.data_ptr()
    return was_marked


def used_too_early() -> Error:
    return make_error("unsupported", _CAUSE, _HINT)
