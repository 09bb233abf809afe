import re

import pytest

from lightning_cudatime import CudaIterationTimer

CHOICES = "'mean', 'sum', 'min', 'max'"


@pytest.mark.parametrize(
    ("reduce_fx", "error", "quoted"),
    [
        ("median", ValueError, "'median'"),
        (("mean", "Sum"), ValueError, "'Sum'"),
        ((), ValueError, "()"),
        (None, TypeError, "None"),
        (max, TypeError, "<built-in function max>"),
        (["mean", 3], TypeError, "['mean', 3]"),
    ],
)
def test_bad_reduce_fx_is_quoted_with_the_choices(reduce_fx, error, quoted):
    with pytest.raises(error, match=f"{CHOICES}.* not {re.escape(quoted)}"):
        CudaIterationTimer(reduce_fx=reduce_fx)


@pytest.mark.parametrize("flag", ["prog_bar", "on_step", "on_epoch"])
@pytest.mark.parametrize("value", ["false", 1, None])
def test_flags_must_be_booleans(flag, value):
    with pytest.raises(TypeError, match=f"{flag} must be True or False, not {value!r}"):
        CudaIterationTimer(**{flag: value})
