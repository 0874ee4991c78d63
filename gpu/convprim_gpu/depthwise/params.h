// cuda:depthwise has no parameters beyond those of its pipeline.
#pragma once

#include "convprim_gpu/hopper/box_params.h"
