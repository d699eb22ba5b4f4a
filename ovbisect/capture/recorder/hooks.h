// What the shim and the recorder share.
#pragma once

// A name that ends in ON has a device among its arguments, and one with WIDE takes its path as a std::wstring.
enum Kind {
    COMPILE, COMPILE_ON, COMPILE_IN_CONTEXT, COMPILE_FILE, COMPILE_FILE_ON, COMPILE_TEXT_ON, IMPORT_MODEL, READ_MODEL,
    COMPILE_WIDE_FILE, COMPILE_WIDE_FILE_ON, READ_WIDE_MODEL, ADD_EXTENSION, ADD_WIDE_EXTENSION,
    NEW_CORE, SET_PROPERTY, SET_PROPERTY_OF, CREATE_REQUEST,
    GET_TENSOR, SET_TENSOR, SET_ONLY_TENSOR, SET_BATCH, SET_CALLBACK, INFER, START_ASYNC, WAIT, WAIT_FOR, CANCEL,
    QUERY_STATE, RESET_STATE, RESET_VARIABLE, GET_STATE, SET_STATE,
};

// On x86-64 each of these functions takes at most six words in registers: the address of its result if that is an
// object, then `this`, then each argument or its address. So one signature serves them all.
typedef void* (*Function)(void*, void*, void*, void*, void*, void*);

// Calls `real` with the six words, exactly once, and returns its result.
typedef void* (*Intercept)(enum Kind kind, Function real, void** words, void* libopenvino);
