# The same file system as the archive of "make dist": tools/dist defines both.
#   docker buildx build --platform linux/amd64,linux/arm64 --build-arg VERSION=v1.0.0 -t REPOSITORY:v1.0.0 .
FROM --platform=$BUILDPLATFORM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION
RUN go run ./tools/dist -targets "linux/$TARGETARCH" -layer /layer.tar \
    && mkdir /image && tar -xf /layer.tar -C /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin
ENTRYPOINT ["/go-runner"]
