# llama-cpp-python forces this on, although it never loads the library, which is slow to compile.
set(LLAMA_BUILD_COMMON OFF)
