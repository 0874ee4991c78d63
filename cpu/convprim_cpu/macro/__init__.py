"""The macrokernel: the loops around the microkernel that `cpu:direct` and `cpu:depthwise` share."""
