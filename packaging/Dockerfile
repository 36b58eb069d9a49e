# `make test-install` runs the RUN lines in new Debian systems; Docker itself has not been tried. After `make portable`:
#   docker build -f packaging/Dockerfile -t uroce build/portable/packages && docker run --rm uroce
FROM debian:13
ADD uroce-*.tar.gz /opt/
RUN ln -s /opt/uroce-*/bin/uroce /usr/local/bin/uroce
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-utils perftest
USER nobody
ENTRYPOINT ["uroce", "run", "--"]
CMD ["ibv_devinfo"]
