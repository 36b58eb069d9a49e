# An example that has not been tried with Docker. From the top of the repository:
#   docker build -f packaging/Dockerfile -t uroce . && docker run --rm uroce
FROM debian:12 AS build
RUN apt-get update && apt-get install -y --no-install-recommends make
COPY . /uroce
RUN make -C /uroce package BUILD=/build

FROM debian:12
COPY --from=build /build/packages/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb ibverbs-utils && rm -r /var/lib/apt/lists/*
USER nobody
ENTRYPOINT ["uroce", "run", "--"]
CMD ["ibv_devinfo"]
