// mpi_pingpong BYTES ROUNDS: prints half a round trip between two ranks, in microseconds.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void play(int rank, char* outbox, char* inbox, int bytes, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    if (rank == 0) MPI_Send(outbox, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(inbox, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(outbox, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
  }
}

int main(int argc, char** argv) {
  int rank = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const int bytes = argc == 3 ? atoi(argv[1]) : 0;
  const int rounds = argc == 3 ? atoi(argv[2]) : 0;
  if (bytes < 1 || rounds < 1) {
    fputs("usage: mpi_pingpong BYTES ROUNDS\n", stderr);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  char* outbox = memset(malloc(bytes), 1, bytes);
  char* inbox = memset(malloc(bytes), 2, bytes);

  play(rank, outbox, inbox, bytes, rounds / 10 + 1);  // Connects and registers.
  const double start = MPI_Wtime();
  play(rank, outbox, inbox, bytes, rounds);
  if (rank == 0) printf("%f\n", (MPI_Wtime() - start) / rounds / 2 * 1e6);

  const int arrived = memcmp(inbox, outbox, bytes) == 0;
  MPI_Finalize();
  free(inbox);
  free(outbox);
  return arrived ? 0 : 1;
}
