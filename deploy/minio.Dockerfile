# MinIO has withdrawn its images from Docker Hub. This is conda-forge's build, which the tests run too.
FROM condaforge/miniforge3 AS fetch
RUN conda create --yes --prefix /opt/minio minio-server=2025.01

FROM debian:trixie-slim
COPY --from=fetch /opt/minio/bin/minio /usr/local/bin/minio
RUN useradd --uid 10001 --create-home minio && install -d -o minio /data
USER 10001
WORKDIR /data
