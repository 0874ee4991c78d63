"""Recognises a pasted benchdnn command line, and says what to write in its place."""

import re
import shlex
from collections.abc import Sequence

from convprim.cli import options
from convprim.cli.sets import workloads
from convprim_conf.problem import FLOATS, PASSES, ArgumentError

# The first kind says how benchdnn itself runs and reports, and the second what it computes.
_HARNESS = (
    r"(.*/)?benchdnn|--conv|--reset|-v\d+|--(mode|mode-modifier|verbose|canonical|cold-cache|perf-template"
    r"|fix-times-per-prb|max-ms-per-prb|skip-impl|fast-ref[\w-]*|allow-enum-tags-only|memory-kind|ctx-\w+)=.*"
)
_COMPUTING = r"--deconv|--(dir|dt|cfg|[swd]tag|mb|alg|engine|batch|match|strides|bia[-_]dt|attr[\w-]*)(=.*)?"
_PROBLEM = r"(g|mb|ic|oc|[iokspd][dhw])\d.*"


def reject(command: str, arguments: Sequence[str]) -> None:
    """Raises if the arguments of `bench`, `tune` or `explain` hold any of benchdnn's own."""
    words = [word for argument in arguments for word in argument.split() if word != "\\"]
    if not any(re.fullmatch(f"{_HARNESS}|{_COMPUTING}", word) for word in words):
        return
    given: dict[str, list[str]] = {}
    kept: list[str] = []
    rest = iter(words)
    for word in rest:
        if re.fullmatch(_COMPUTING, word):
            flag, has_value, value = word.partition("=")
            value = value if has_value or flag == "--deconv" else next(rest, "")
            given[flag] = list(dict.fromkeys([*given.get(flag, []), *value.split(",")]))
        elif not re.fullmatch(_HARNESS, word):
            kept.append(word)
    if command != "explain" and not any(word.startswith("--pass") for word in kept):
        given.setdefault("--dir", ["FWD_D"])  # benchdnn goes forward by default, and we run every pass

    flags: dict[str, str] = {}
    lost: list[str] = []
    has_problem = any(re.fullmatch(_PROBLEM, word, re.IGNORECASE) for word in kept)
    for flag, values in given.items():
        found = [_translated(flag, value.lower()) for value in values]
        if flag == "--dir" and command != "explain" and None not in found:
            flags[flag] = " ".join(dict.fromkeys(map(str, found)))
        elif len(found) > 1 or found[0] is None or not _agrees(found[0], flags):
            lost.append(f"{flag}={','.join(values)}")
        elif flag == "--mb" and int(values[0]):
            kept = [_with_batch(word, values[0]) for word in kept]
            lost += [] if has_problem else [f"--mb={values[0]}"]
        else:
            flags[flag] = found[0]
    if any(value.upper().endswith("B") for value in given.get("--dir", ())):
        lost.append("the bias")
    if not has_problem and not {"all", "models", *workloads("cpu")} & {word.partition("/")[0] for word in kept}:
        kept.insert(0, "PROBLEM")
    line = " ".join(["convprim", command, shlex.join(kept), *filter(None, dict.fromkeys(flags.values()))])
    advice = f"There is no equivalent of {' or '.join(lost)}. For the rest, write" if lost else "Write"
    raise ArgumentError(f"benchdnn's problems are read, but not its flags. {advice}:\n  {line}")


def _translated(flag: str, value: str) -> str | None:
    """None if there is no equivalent."""
    if flag == "--dir":
        return f"--pass {name}" if (name := options.pass_name(value)) in PASSES else None
    if flag in ("--dt", "--cfg"):
        name, *others = {options.dtype_name(part) for part in re.findall(r"[a-z]+\d*", value)} or {""}
        return f"--dtype {name}" if not others and name in [dtype.name for dtype in FLOATS] else None
    if flag in ("--stag", "--dtag") and (name := options.layout_name(value)) in ("NCX", "NXC"):
        return f"--layout {name}"
    if flag == "--engine":
        return f"--backend {name}" if (name := options.backend_name(value.split(":")[0])) in ("cpu", "cuda") else None
    if flag == "--alg":
        return {"direct": "", "auto": "--algorithm auto", "wino": "--algorithm auto --impl cpu:winograd"}.get(value)
    if flag == "--deconv":
        return "--transposed"
    if flag == "--mb":
        return "" if re.fullmatch(r"[0-9]{1,15}", value) else None
    return "" if value in ("", "any", "undef") else None


def _agrees(translation: str, flags: dict[str, str]) -> bool:
    """One --layout serves both src and dst."""
    name = translation.partition(" ")[0]
    return all(other == translation for other in flags.values() if other.partition(" ")[0] == name)


def _with_batch(word: str, batch: str) -> str:
    if not re.fullmatch(_PROBLEM, word, re.IGNORECASE):
        return word
    return f"mb{batch}" + re.sub(r"^([^n]*?)mb\d+", r"\1", word, flags=re.IGNORECASE)
