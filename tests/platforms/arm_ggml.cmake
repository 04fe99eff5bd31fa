# The rest of llama.cpp is left unoptimized, which compiles much sooner. ggml is where the emulator spends its time.
add_compile_options(-O1)
