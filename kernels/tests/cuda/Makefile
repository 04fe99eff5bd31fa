# Run by `build`, in the output folder.
COMPILE = g++ -std=c++17 -O1 -fPIC -Wall -I$(CUDA)/include -I$(KERNELS) -I$(GGML)/include -isystem $(GGML)/src -c $< -o $@
NVCC = nvcc -std=c++17 -arch=sm_89 -fdevice-syntax-only -Xcompiler -fPIC -c $< -o $@
LINK = g++ -shared -o $@ $(filter %.o,$^) -L. -lstubcuda -Wl,-rpath,$(CURDIR)
HEADERS = $(wildcard $(patsubst %,$(KERNELS)/%/*.h,cuda gpu ggml tiers cpu))
KERNEL_OBJECTS = $(filter-out %/device_hooks.cpp.o,$(shell cat $(OBJECTS)/objects-Release.txt))

all: ggml-cuda.so strata_kernels.so

# ggml's own functions stay undefined, and are found in the llama.cpp that is already loaded.
ggml-cuda.so: $(patsubst %.cu,%.o,$(wildcard units/*.cu)) shadow.o libstubcuda.so
	$(LINK)

strata_kernels.so: cuda/api.o cuda/driver.o cuda/images.o device_hooks.o $(KERNEL_OBJECTS)
	g++ -shared -o $@ $^ -Wl,--no-undefined

# It has the name of NVIDIA's driver, by which Strata's kernels look for it.
libstubcuda.so: device.o memory.o streams.o launches.o driver_api.o strata_launches.o unmodelled.o waiting.o
	g++ -shared -o $@ $^ -Wl,-soname,libcuda.so.1 -Wl,--no-undefined
	ln -sf $@ libcuda.so.1

units/%.o: units/%.cu
	$(NVCC) -O0 -w -extended-lambda -include units/options.h -Iunits -I$(GGML)/include -I$(GGML)/src -I$(CUDA_HEADERS) \
	    -DGGML_CUDA_USE_GRAPHS -DGGML_BACKEND_DL -DGGML_BACKEND_BUILD -DGGML_BACKEND_SHARED -DGGML_SHARED

cuda/%.o: $(KERNELS)/cuda/%.cpp $(HEADERS)
	mkdir -p cuda && $(COMPILE) -fvisibility=hidden

cuda/images.cpp: $(KERNELS)/cuda/compile.py $(KERNELS)/cuda/kernels.cu $(KERNELS)/gpu/kernels.h
	mkdir -p cuda && python3 $< $@

cuda/images.o: cuda/images.cpp
	$(COMPILE) -fvisibility=hidden

device_hooks.o: $(KERNELS)/gpu/device_hooks.cpp $(HEADERS)
	$(COMPILE) -DSTRATA_CUDA -fvisibility=hidden

waiting.o: $(KERNELS)/cpu/waiting.cpp $(HEADERS)
	$(COMPILE) -fvisibility=hidden

%.o: $(HERE)/%.cpp $(HERE)/stub.h
	$(COMPILE)

strata_launches.o: $(KERNELS)/gpu/kernels.h
