#include "shm/restartable_copy.h"

#ifdef __x86_64__
#include "base/fault_fixup.h"

// glibc registers each thread from 2.35 on. They are weak, so that one binary serves older versions too.
[[gnu::weak, gnu::visibility("default")]] extern const unsigned rseq_size asm("__rseq_size");
[[gnu::weak, gnu::visibility("default")]] extern const ptrdiff_t rseq_offset asm("__rseq_offset");

namespace uroce::shm {

constexpr uint32_t kRseqSignature = 0x5305'3053;  // glibc's RSEQ_SIG.

bool has_restartable_copy() noexcept { return &rseq_size != nullptr && rseq_size != 0; }

// The store of the tail is the sequence's last instruction, so that a program which has seen it never sees it again.
// Label 3 describes the sequence, 1 and 2 bound it, and the kernel restarts it at 4, which a signature precedes.
#define UROCE_RESTARTABLE_COPY(load_tail, store_tail)                                                          \
  asm volatile(                                                                                                \
      ".pushsection .data.rel.ro, \"aw\"\n .balign 32\n"                                                       \
      "3: .long 0, 0\n .quad 1f, 2f - 1f, 4f\n .popsection\n"                                                  \
      "jmp 4f\n .byte 0x0f, 0xb9, 0x3d\n .long %c[signature]\n"                                                \
      "4: lea 2f(%%rip), %%rax\n mov %%rax, %[commit_address]\n"                                               \
      "mov %[to], %%rdi\n mov %[from], %%rsi\n mov %[body], %%rcx\n"                                           \
      "lea 3b(%%rip), %%rax\n mov %%rax, %%fs:8(%[area])\n"                                                    \
      "1: cmp %[control], %[word]\n jne 9f\n"                                                                  \
      "cmp $256, %%rcx\n jb 5f\n rep movsb\n"                                                                  \
      "5: cmp $8, %%rcx\n jb 6f\n"                                                                             \
      "mov (%%rsi), %%rax\n mov %%rax, (%%rdi)\n add $8, %%rsi\n add $8, %%rdi\n"                              \
      "sub $8, %%rcx\n jmp 5b\n"                                                                               \
      "6: jrcxz 7f\n"                                                                                          \
      "mov (%%rsi), %%al\n mov %%al, (%%rdi)\n inc %%rsi\n inc %%rdi\n dec %%rcx\n jmp 6b\n"                   \
      "7: " load_tail "\n" store_tail                                                                          \
      "\n"                                                                                                     \
      "2: mov %[served], %[served_word]\n movb $1, %[done]\n"                                                  \
      "jmp 9f\n 8: movb $2, %[done]\n 9:\n" UROCE_FAULT_FIXUP("4b", "2b", "8b")                                \
      : [done] "+m"(done), [served_word] "=m"(ring.served), [commit_address] "=m"(ring.commit_address)         \
      : [to] "rm"(to), [from] "rm"(from), [body] "rm"(body), [control] "r"(control), [word] "m"(ring.control), \
        [served] "r"(served), [area] "r"(rseq_offset), [signature] "i"(kRseqSignature)                         \
      : "rax", "rcx", "rsi", "rdi", "memory", "cc")

RingCopy copy_while_open(CopyRing& ring, uint64_t control, std::byte* to, const std::byte* from, size_t size,
                         uint32_t served) noexcept {
  RingCopy done = RingCopy::kRevoked;
  const size_t tail = std::min<size_t>(std::bit_floor(size), sizeof(uint64_t));
  const size_t body = size - tail;
  switch (tail) {
    case 8: UROCE_RESTARTABLE_COPY("mov (%%rsi), %%rax", "mov %%rax, (%%rdi)"); break;
    case 4: UROCE_RESTARTABLE_COPY("mov (%%rsi), %%eax", "mov %%eax, (%%rdi)"); break;
    case 2: UROCE_RESTARTABLE_COPY("mov (%%rsi), %%ax", "mov %%ax, (%%rdi)"); break;
    default: UROCE_RESTARTABLE_COPY("mov (%%rsi), %%al", "mov %%al, (%%rdi)"); break;
  }
  return done;
}

}  // namespace uroce::shm
#else
namespace uroce::shm {

bool has_restartable_copy() noexcept { return false; }
RingCopy copy_while_open(CopyRing&, uint64_t, std::byte*, const std::byte*, size_t, uint32_t) noexcept {
  return RingCopy::kRevoked;
}

}  // namespace uroce::shm
#endif
