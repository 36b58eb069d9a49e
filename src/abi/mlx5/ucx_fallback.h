#pragma once

namespace uroce::abi::mlx5 {

// From 1.16, UCX adds 8 times the low byte of its peer's process id to the address of each atomic and fenced put. It
// makes the key that undoes this only through DEVX, so without that the bytes land in the wrong place. A program that
// is right on a card must be right here, so if the caller is that part of UCX, it is shown an id whose low byte is 0.
void cancel_ucx_atomic_offset();

}  // namespace uroce::abi::mlx5
