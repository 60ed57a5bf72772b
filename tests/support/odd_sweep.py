"""Puts odd values into every argument of every public function. Run as `odd_sweep.py DEVICE`.

It names each trial before it makes it, so that the last line of a crash shows the cause.
"""

import dataclasses
import inspect
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import torch

import specdec_jit as s
from odd_values import ALL_DTYPES, EQUAL, UNUSABLE, in_dtype, numpy_scalars, one_rank
from public_calls import public_calls

HOLDERS = (s.Logprobs, s.Sampling, s.VerifyResult, SimpleNamespace)


def members(holder):
    return {name: value for name, value in vars(holder).items() if not name.startswith("_")}


def places(function, arguments):
    """Each argument and each field of one, with its value, defaults included."""
    given = inspect.signature(function).bind(**arguments)
    given.apply_defaults()
    for name, value in given.arguments.items():
        if "sampling" not in arguments or name in arguments:
            yield (name,), value
        if isinstance(value, HOLDERS):
            yield from (((name, field), own) for field, own in members(value).items())


def described(value):
    """All the numbers in a result or an argument."""
    if isinstance(value, torch.Tensor):
        return "meta" if value.is_meta else value.tolist()
    if isinstance(value, (tuple, list)):
        return [described(item) for item in value]
    if dataclasses.is_dataclass(value) or isinstance(value, (s.DraftVocabulary, s.TokenHistory)):
        return described([v for k, v in vars(value).items() if k != "_binding"])
    return value if isinstance(value, int) else None


def copied(value):
    if isinstance(value, HOLDERS):
        return type(value)(**{name: copied(own) for name, own in members(value).items()})
    return value.clone() if isinstance(value, torch.Tensor) else value


def replaced(arguments, place, value):
    name, *field = place
    if field:
        value = type(arguments[name])(**members(arguments[name]) | {field[0]: value})
    return arguments | {name: value}


def outcome(function, arguments, place, value):
    """What the call returns, what it leaves in the other arguments, and the generator's state."""
    own = replaced({name: copied(given) for name, given in arguments.items()}, place, value)
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(1)
    result = function(**own)
    del own[place[0]]
    return described([result, list(own.values()), torch.rand(1)])


def trials(value):
    """Yields a label, an odd value, the plain one that it stands for, and whether it must work."""
    if isinstance(value, torch.Tensor):
        yield from ((label, make(value), value, True) for label, make in EQUAL.items())
        yield from ((str(dtype), *in_dtype(value, dtype), False) for dtype in ALL_DTYPES)
        yield "a numpy scalar", np.int64(1), 1, False
    elif isinstance(value, (bool, int, float)):
        number = next(kind(value) for kind in (bool, int, float) if isinstance(value, kind))
        yield from ((repr(scalar), scalar, number, True) for scalar in numpy_scalars(number))
    tensor = value if isinstance(value, torch.Tensor) else torch.ones(())
    yield from ((label, make(tensor), None, False) for label, make in UNUSABLE.items())


def fault_of(function, arguments, place, value, trial):
    label, odd, stands_for, must_work = trial
    is_tensor = isinstance(value, torch.Tensor)
    try:
        got = outcome(function, arguments, place, odd)
    except Exception as error:
        is_named = isinstance(error, (TypeError, ValueError)) and place[-1] in str(error)
        if must_work and is_tensor and is_named:
            must_work = not is_written(function, arguments, place, value)
        if must_work:
            return f"refused: {error!r}"
        return None if is_named or not is_tensor else f"not named: {error!r}"
    if stands_for is None and not is_tensor:
        return None  # a flag or an option, to which any object is as good as its truth
    stands_for = copied(value if stands_for is None else stands_for)
    wanted = outcome(function, arguments, place, stands_for)
    is_rounded = place == ("out",) and "softmax" in function.__name__ and label.endswith("float16")
    if repr(got) == repr(wanted) or got[0] == "meta" or is_rounded:
        return None
    return "differs silently"


def is_written(function, arguments, place, value):
    outcome(function, arguments, place, own := value.clone())
    return own._version > 0


def sweep():
    seen = set()
    for function, arguments in public_calls():
        for place, value in places(function, arguments):
            case = function, place, value if isinstance(value, (int, float)) else type(value)
            for trial in () if case in seen else trials(value):
                where = f"{function.__module__}.{function.__name__}: {'.'.join(place)}={trial[0]}"
                print(where, flush=True)
                if fault := fault_of(function, arguments, place, value, trial):
                    print("FAULT", where, fault[:200], file=sys.stderr)
            seen.add(case)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with one_rank(), torch.device(sys.argv[1]):
        sweep()
