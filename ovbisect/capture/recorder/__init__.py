"""The native recorder: `shim.c` is preloaded into the program, and loads `recorder.cpp` once OpenVINO is called."""
