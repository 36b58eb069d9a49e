// mpi_check [LARGEST]: point-to-point, collective and one-sided calls from 1 byte to LARGEST, with every byte checked.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, ranks, left, right;
static uint8_t *outbox, *inbox;

// Differs by sender, call and place, so that stale, misplaced and foreign bytes all show.
static uint8_t byte_at(size_t index, unsigned seed) {
  return (uint8_t)(((uint32_t)index + seed * 7919U) * 2654435761U >> 24);
}

static unsigned seed_of(int sender, size_t size, const char* call) {
  unsigned seed = (unsigned)size * 131U + (unsigned)sender;
  for (; *call != '\0'; ++call) seed = seed * 31U + (unsigned)*call;
  return seed;
}

static void fill(uint8_t* bytes, size_t size, const char* call) {
  const unsigned seed = seed_of(rank, size, call);
  for (size_t i = 0; i < size; ++i) bytes[i] = byte_at(i, seed);
}

static void fail(const char* call, size_t size, size_t index) {
  fprintf(stderr, "rank %d: %s of %zu bytes is wrong at %zu\n", rank, call, size, index);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// `bytes` should be `count` bytes from `first` on of the `size` that the sender filled.
static void expect_part(const uint8_t* bytes, size_t first, size_t count, size_t size, int sender, const char* call) {
  const unsigned seed = seed_of(sender, size, call);
  for (size_t i = 0; i < count; ++i) {
    if (bytes[i] != byte_at(first + i, seed)) fail(call, size, first + i);
  }
}

static void expect(const uint8_t* bytes, size_t size, int sender, const char* call) {
  expect_part(bytes, 0, size, size, sender, call);
}

static void point_to_point(size_t size) {
  fill(outbox, size, "MPI_Sendrecv");
  MPI_Sendrecv(outbox, (int)size, MPI_BYTE, right, 0, inbox, (int)size, MPI_BYTE, left, 0, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
  expect(inbox, size, left, "MPI_Sendrecv");

  // The message is there before its receive.
  MPI_Request request;
  fill(outbox, size, "MPI_Issend");
  MPI_Issend(outbox, (int)size, MPI_BYTE, left, 1, MPI_COMM_WORLD, &request);
  MPI_Probe(right, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Recv(inbox, (int)size, MPI_BYTE, right, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  expect(inbox, size, right, "MPI_Issend");
}

static void collectives(size_t size) {
  const int root = (int)(size / 3 % (size_t)ranks);
  fill(inbox, size, "MPI_Bcast");
  MPI_Bcast(inbox, (int)size, MPI_BYTE, root, MPI_COMM_WORLD);
  expect(inbox, size, root, "MPI_Bcast");

  fill(outbox, size, "MPI_Allreduce");
  MPI_Allreduce(outbox, inbox, (int)size, MPI_BYTE, MPI_BXOR, MPI_COMM_WORLD);
  for (int other = 1; other < ranks; ++other) {
    const unsigned seed = seed_of(other, size, "MPI_Allreduce");
    for (size_t i = 0; i < size; ++i) inbox[i] ^= byte_at(i, seed);
  }
  expect(inbox, size, 0, "MPI_Allreduce");

  const size_t share = (size + ranks - 1) / ranks;
  fill(outbox, share * ranks, "MPI_Alltoall");
  MPI_Alltoall(outbox, (int)share, MPI_BYTE, inbox, (int)share, MPI_BYTE, MPI_COMM_WORLD);
  for (int other = 0; other < ranks; ++other)
    expect_part(inbox + other * share, rank * share, share, share * ranks, other, "MPI_Alltoall");
}

static void one_sided(size_t size, MPI_Win window, uint8_t* exposed) {
  fill(outbox, size, "MPI_Put");
  MPI_Win_fence(0, window);
  MPI_Put(outbox, (int)size, MPI_BYTE, right, 0, (int)size, MPI_BYTE, window);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  expect(exposed, size, left, "MPI_Put");

  MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
  fill(exposed, size, "MPI_Get");
  MPI_Win_unlock(rank, window);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Win_lock(MPI_LOCK_SHARED, left, 0, window);
  MPI_Get(inbox, (int)size, MPI_BYTE, left, 0, (int)size, MPI_BYTE, window);
  MPI_Win_unlock(left, window);
  expect(inbox, size, left, "MPI_Get");
  MPI_Barrier(MPI_COMM_WORLD);
}

// Every rank draws tickets from one counter, so together they must hold each number once.
static void atomics(void) {
  enum { kTickets = 20 };
  const int64_t one = 1;
  int64_t* counter = NULL;
  MPI_Win window;
  MPI_Win_allocate(sizeof *counter, sizeof *counter, MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &window);
  *counter = 0;
  MPI_Barrier(MPI_COMM_WORLD);
  int64_t sum = 0;
  MPI_Win_lock_all(0, window);
  for (int i = 0; i < kTickets; ++i) {
    int64_t ticket = 0;
    MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, 0, MPI_SUM, window);
    MPI_Win_flush(0, window);
    sum += ticket;
  }
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  const int64_t drawn = (int64_t)kTickets * ranks;
  if (sum != drawn * (drawn - 1) / 2) fail("MPI_Fetch_and_op", sizeof sum, 0);

  const int64_t claim = -1 - rank;
  int64_t found = 0;
  MPI_Compare_and_swap(&claim, &drawn, &found, MPI_INT64_T, 0, 0, window);
  MPI_Win_unlock_all(window);
  int winners = found == drawn;
  MPI_Allreduce(MPI_IN_PLACE, &winners, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  if (winners != 1) fail("MPI_Compare_and_swap", sizeof found, 0);
  MPI_Win_free(&window);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  left = (rank + ranks - 1) % ranks;
  right = (rank + 1) % ranks;
  const size_t largest = argc > 1 ? strtoul(argv[1], NULL, 0) : 16 << 20;
  outbox = malloc(largest + ranks);
  inbox = malloc(largest + ranks);
  uint8_t* exposed = malloc(largest);
  MPI_Win window;
  MPI_Win_create(exposed, (MPI_Aint)largest, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

  size_t checked = 0;
  for (size_t size = 1; size <= largest; size *= 8) {
    point_to_point(size);
    collectives(size);
    one_sided(size, window, exposed);
    if (size < largest) point_to_point(size * 2 + 1);
    checked = size;
  }
  atomics();

  MPI_Win_free(&window);
  if (rank == 0) printf("%d ranks agree up to %zu bytes\n", ranks, checked);
  MPI_Finalize();
  free(exposed);
  free(inbox);
  free(outbox);
  return 0;
}
