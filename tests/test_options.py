import re

import pytest

from lightning_cudatime import CudaIterationTimer

CHOICES = "'mean', 'sum', 'min', 'max', 'p50', 'p95', 'p99'"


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


@pytest.mark.parametrize("flag", ["prog_bar", "on_step", "on_epoch", "print_summary"])
@pytest.mark.parametrize("value", ["false", 1, None])
def test_flags_must_be_booleans(flag, value):
    with pytest.raises(TypeError, match=f"{flag} must be True or False, not {value!r}"):
        CudaIterationTimer(**{flag: value})


@pytest.mark.parametrize(
    ("argument", "value", "error", "message"),
    [
        ("batch_size_fn", 32, TypeError, "must be a function of the batch, or None, not 32"),
        ("length_fn", "len", TypeError, "must be a function of the batch, or None, not 'len'"),
        ("dirpath", True, TypeError, "must be a path, or None, not True"),
        ("dirpath", "", ValueError, "must not be empty"),
    ],
)
def test_other_bad_arguments(argument, value, error, message):
    with pytest.raises(error, match=f"{argument} {message}"):
        CudaIterationTimer(**{argument: value})
