// All that the bindings need of Paddle. The GPU proof replaces this file, to run them where there is no
// Paddle.
#pragma once

#include "paddle/common/ddim.h"
#include "paddle/common/enforce.h"
#include "paddle/common/exception.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
