"""`cpu:reference` is slow and plain, and judges the others."""

from convprim_conf.planning import Implementation
from convprim_cpu.reference.definition import ReferenceKernel, plan

REFERENCE = Implementation("cpu:reference", plan, ReferenceKernel, scatters=True, only_by_name=True)
