#include "moesaic/tensor.h"

#include <algorithm>

#include "common/message.h"

namespace moesaic {

TensorView contiguous(void* data, DType dtype, std::initializer_list<int64_t> shape, Device device) {
  if (shape.size() > TensorView::kMaxDims) {
    refuse("shape has ", shape.size(), " axes, but a view has at most ", TensorView::kMaxDims,
           ". Merge some.");
  }
  TensorView view{.data = data, .dtype = dtype, .device = device, .ndim = static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  int64_t stride = 1;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

}  // namespace moesaic
