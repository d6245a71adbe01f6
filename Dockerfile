# docker build -t nibble .
# docker run --gpus all -p 8000:8000 -v nibble:/cache nibble serve MODEL --host 0.0.0.0

FROM mambaorg/micromamba:2 AS micromamba

FROM debian:13-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates make
COPY --from=micromamba /bin/micromamba /usr/local/bin/
WORKDIR /nibble
COPY . .
RUN make package && mkdir /package && tar -xzf dist/nibble-*.tar.gz -C /package --strip-components=1

FROM debian:13-slim
# NVIDIA's driver comes from the host. Intel's and AMD's are Mesa's, which must be in the image.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home nibble && install -d -o nibble /cache
COPY --from=build /package /usr/local
USER 1000
ENV HF_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["nibble"]
CMD ["--help"]
