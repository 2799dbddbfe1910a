# docker build --target gpu --tag galley:0.1.0-gpu .
# docker build --target cpu --tag galley:0.1.0-cpu .

FROM debian:12.15-slim@sha256:7ff6ba31527b9e336162fa061746c366c4b2032f4d2cff2078bea43f78efe3f8 AS cpu
WORKDIR /src
COPY deploy/install.sh deploy/
RUN bash deploy/install.sh system
RUN bash deploy/install.sh documents
COPY pyproject.toml overrides.txt ./
RUN bash deploy/install.sh engine cpu
COPY . .
RUN bash deploy/install.sh galley
ENV PATH=/opt/galley/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface USER=galley
ENV GALLEY_HOST=0.0.0.0 GALLEY_ANONYMOUS=refuse PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["galley", "serve"]

# The devel image, because FlashInfer and DeepGEMM compile their kernels with nvcc at run time.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04@sha256:b7ae301dea2c162444795462ce17a05f6a516e5a75944b57af5b88540a1a2266 AS gpu
WORKDIR /src
COPY deploy/install.sh deploy/
RUN bash deploy/install.sh system libibverbs1 ibverbs-providers
RUN bash deploy/install.sh documents
COPY pyproject.toml overrides.txt ./
RUN bash deploy/install.sh engine gpu
COPY . .
RUN bash deploy/install.sh galley
ENV PATH=/opt/galley/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface USER=galley
ENV GALLEY_HOST=0.0.0.0 GALLEY_ANONYMOUS=refuse PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["galley", "serve"]
