# Run by `build`, in the output folder.
COMPILE = g++ -std=c++17 -O1 -fPIC -Wall -I$(CUDA)/include -I$(KERNELS) -I$(GGML)/include -isystem $(GGML)/src -c $< -o $@
NVCC = nvcc -std=c++17 -arch=sm_89 -fdevice-syntax-only -Xcompiler -fPIC -c $< -o $@
LINK = g++ -shared -o $@ $(filter %.o,$^) -L. -lstubcuda -Wl,-rpath,$(CURDIR)
HEADERS = $(wildcard $(KERNELS)/gpu/*.h $(KERNELS)/ggml/*.h $(KERNELS)/tiers/*.h $(KERNELS)/cpu/*.h)
# A build folder keeps the objects of sources that have been deleted.
BUILT = $(OBJECTS)/CMakeFiles/strata_objects.dir
SOURCES = $(filter-out %/device_hooks.cpp,$(wildcard $(KERNELS)/*/*.cpp $(KERNELS)/cpu/x86/*.cpp))
KERNEL_OBJECTS = $(wildcard $(patsubst $(KERNELS)/%,$(BUILT)/%.o,$(SOURCES)))

all: ggml-cuda.so strata_kernels.so

# ggml's own functions stay undefined, and are found in the llama.cpp that is already loaded.
ggml-cuda.so: $(patsubst %.cu,%.o,$(wildcard units/*.cu)) shadow.o libstubcuda.so
	$(LINK)

strata_kernels.so: driver.o device_hooks.o $(KERNEL_OBJECTS) libstubcuda.so
	$(LINK) -Wl,--no-undefined

libstubcuda.so: device.o memory.o streams.o launches.o strata_launches.o unmodelled.o
	g++ -shared -o $@ $^

units/%.o: units/%.cu
	$(NVCC) -O0 -w -extended-lambda -include units/options.h -Iunits -I$(GGML)/include -I$(GGML)/src -I$(CUDA_HEADERS) \
	    -DGGML_CUDA_USE_GRAPHS -DGGML_BACKEND_DL -DGGML_BACKEND_BUILD -DGGML_BACKEND_SHARED -DGGML_SHARED

driver.o: $(KERNELS)/cuda/driver.cu $(HEADERS)
	$(NVCC) -O1 -I$(KERNELS) -Xcompiler -fvisibility=hidden

device_hooks.o: $(KERNELS)/gpu/device_hooks.cpp $(HEADERS)
	$(COMPILE) -DSTRATA_CUDA -fvisibility=hidden

%.o: $(HERE)/%.cpp $(HERE)/stub.h
	$(COMPILE)

strata_launches.o: $(KERNELS)/gpu/kernels.h
