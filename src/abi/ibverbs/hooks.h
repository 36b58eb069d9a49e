// What the interposers ask of libibverbs.so.1, which holds all state. They always come from one build.
#pragma once

#include <csignal>
#include <cstddef>

#include "inspect/device/sysfs.h"
#include "inspect/hooks/memory_loss.h"

extern "C" {

// False if the settings are bad, or if it is uroce itself that asks.
bool uroce_find_path(const char* path, bool follow, uroce::verbs::SysfsEntry* entry) noexcept;

// Says once that a part of the program will not find the device.
void uroce_note_private_library(const char* reason) noexcept;

// Call before the kernel discards or zeroes these pages. Takes no lock and allocates nothing.
void uroce_before_discard(void* address, size_t size) noexcept;

// For --strict, around a call that gives up memory. The first is false for uroce's own calls, and while no device is
// open. If the second gives 0, the third is left out; else it is told what was in fact given up. None allocates.
bool uroce_watches_memory(const void* called_from) noexcept;
uint64_t uroce_before_loss(const uroce::inspect::MemoryLoss* loss) noexcept;
void uroce_after_loss(uint64_t serial, uroce::mem::Range expected, const uroce::inspect::MemoryLoss* loss) noexcept;

void uroce_before_exit() noexcept;

// As sigaction, for the signals of a fault once our handler is in front of the program's. False for any other.
bool uroce_exchange_fault_action(int signal, const struct sigaction* action, struct sigaction* old) noexcept;
// Call before this thread's signal mask is read or changed.
void uroce_before_signal_mask_use() noexcept;

// The first of uroce's own descriptors in this range, or -1.
int uroce_first_own_descriptor(unsigned first, unsigned last) noexcept;
}
