# An engine's own image, with specdec_jit and its kernels. See docs/operating.md.
ARG BASE=vllm/vllm-openai:v0.36.0

FROM $BASE AS build
ARG KERNELS="--for vllm --arch 90"
COPY . /src
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /src
RUN python3 -m pip install "$(ls /wheels/*.whl)[nvcc]"
RUN python3 -m specdec_jit build $KERNELS --cache-dir /opt/specdec_jit

FROM $BASE
ARG KERNELS="--for vllm --arch 90"
COPY --from=build /wheels /wheels
COPY --from=build /opt/specdec_jit /opt/specdec_jit
RUN python3 -m pip install /wheels/*.whl
ENV SPECDEC_JIT_PLUGIN=require SPECDEC_JIT_CACHE_DIR=/opt/specdec_jit SPECDEC_JIT_NO_COMPILE=1
RUN python3 -m specdec_jit check $KERNELS
