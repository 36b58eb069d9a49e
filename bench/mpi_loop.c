// mpi_loop pingpong|alltoall BYTES ROUNDS: prints the microseconds of half a round trip between two ranks, or of one
// MPI_Alltoall among any number.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void ping_pong(int rank, char* outbox, char* inbox, int bytes) {
  if (rank == 0) MPI_Send(outbox, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
  MPI_Recv(inbox, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(outbox, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void all_to_all(int rank, char* outbox, char* inbox, int bytes) {
  (void)rank;
  MPI_Alltoall(outbox, bytes, MPI_BYTE, inbox, bytes, MPI_BYTE, MPI_COMM_WORLD);
}

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int bytes = argc == 4 ? atoi(argv[2]) : 0;
  const int rounds = argc == 4 ? atoi(argv[3]) : 0;
  if (bytes < 1 || rounds < 1) {
    fputs("usage: mpi_loop pingpong|alltoall BYTES ROUNDS\n", stderr);
    return MPI_Abort(MPI_COMM_WORLD, 2);
  }
  const int is_ping_pong = strcmp(argv[1], "pingpong") == 0;
  void (*const exchange)(int, char*, char*, int) = is_ping_pong ? ping_pong : all_to_all;
  const size_t size = (size_t)bytes * (is_ping_pong ? 1 : ranks);
  char* outbox = memset(malloc(size), 1, size);
  char* inbox = memset(malloc(size), 2, size);

  for (int round = 0; round <= rounds / 10; ++round) exchange(rank, outbox, inbox, bytes);  // Connects and registers.
  const double start = MPI_Wtime();
  for (int round = 0; round < rounds; ++round) exchange(rank, outbox, inbox, bytes);
  if (rank == 0) printf("%f\n", (MPI_Wtime() - start) / rounds / (is_ping_pong ? 2 : 1) * 1e6);

  const int arrived = memcmp(inbox, outbox, size) == 0;
  MPI_Finalize();
  free(inbox);
  free(outbox);
  return arrived ? 0 : 1;
}
