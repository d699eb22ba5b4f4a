"""A small file of each format, spelled out by hand, with the values that it holds."""

import numpy as np

NAN, INF = np.nan, np.inf
_F32_1_TO_6 = bytes.fromhex("0000803f 00000040 00004040 00008040 0000a040 0000c040")
ONE_TO_SIX = np.arange(1.0, 7).reshape(2, 3)

IEB = (
    b"IEB0\x00\x01\x04\x02"
    + bytes.fromhex("02000000 03000000 00000000 00000000 00000000 00000000 00000000 ff000000")
    + bytes.fromhex("4800000000000000 1800000000000000 0000000000000000 0000000000000000")
    + _F32_1_TO_6
)
# From an old Windows build: a header of 56 bytes, u8 in the first scheme, and a scale for each channel.
OLD_IEB = (
    b"IEB0\x00\x01\x28\x02"
    + bytes.fromhex("01000000 02000000 00000000 00000000 00000000 00000000 00000000 01000000")
    + bytes.fromhex("38000000 02000000 3a000000 08000000")
    + bytes.fromhex("03c8 0000003f 00000040")
)
IEB_TEXT = "f32 3D shape: 1 2 2 (4) by address 0x0x55e0c0\n0.333333\n-nan\n1e-07\n-inf\n"
GPU_TEXT = (
    "shape: [b:1, f:1, x:3, y:2, z:1, w:1, u:1, v:1, g:1] (count: 6, addr: 0x7f00, original format: b_fs_yx_fsv16)\n"
    "1.000000\n2.000000\n3.000000\n4.000000\n-nan(ind)\n6.000000\n"
)
GPU_RAW = (
    "shape: [b:1, f:3, x:2, y:1, z:1, w:1] (count: 6, original format: b_fs_yx_fsv2) raw data\n"
    "1.000000\n3.000000\n2.000000\n4.000000\n5.000000\n9.000000\n6.000000\n9.000000\n"
)
GPU_BINARY = bytes.fromhex("003c 0042 0040 0044 0045 ffff 0046 ffff")
ORT_CONSOLE = """Loading the model
ids
9007199254740993, -2, 3

Q
Shape:{2,3}
Thread ID:140
1, 2, 3
4, 5, 6

batch_size=2
Thread ID:140
K
0.5, 1.5
2.5, inf

-0.099975586, 1e-07
6.5, 7.5


V
Shape:{2,1,1,2}
OrtMemoryInfo:[name:Cuda id:0 OrtMemType:0]
[0]:
1, 2


[1]:
3, 4


"""
ORT_NODES = """ Placement: CPUExecutionProvider
-----------
Split node: /blk/Split
Input 0 Name: x
 Shape: {2,3}
1, 2, 3
4, 5, 6

Input 1 is optional and was not provided.
Input 2 Name: none
 Shape: {0}
no data Placement: CPUExecutionProvider
-----------
Output 0 Name: top
 Shape: {}
1.5

Min=1.5,Max=1.5
Output 1 Name: rest
 Shape: {1,1,1,2}
-1, nan


-----------
Neg node: /blk/Neg
Input 0 Name: top
 Shape: {}
1.5

-----------
Output 0 Name: list
 is non-tensor type.
"""
CLDNN = """Debug Options:
\tDebug Layer Content: 1
Input (2) = 0.5, 0.25,\x20
conv1:
  Layout: ( f32, bfyx, [1,1,3,2,] )
conv1:
  Layout: ( f32, bfyx, [1,1,3,2,] [0,0,0,0,] [0,0,0,0,] )
1, 2, 3,\x20
4, 5, 0.3333333433,\x20


[Plugin Internal Metric]: \tLoading took: 1.5 ms
"""
_NPY_HEADER = b"{'descr': '>f4', 'fortran_order': True, 'shape': (2, 3), }".ljust(117) + b"\n"
NPY = (
    b"\x93NUMPY\x01\x00\x76\x00" + _NPY_HEADER + bytes.fromhex("3f800000 40800000 40000000 40a00000 40400000 40c00000")
)
_SAFE_HEADER = b'{"__metadata__":{},"y":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}}'
SAFETENSORS = bytes([len(_SAFE_HEADER), 0, 0, 0, 0, 0, 0, 0]) + _SAFE_HEADER + bytes.fromhex("803f 20c0")
# dims 2 and 3, the type FLOAT, the name, and raw_data.
PROTO = bytes.fromhex("0802 0803 1001 4205") + b"/a:b0" + bytes.fromhex("4a18") + _F32_1_TO_6
_BASE64 = "k05VTVBZAQAzAHsnZGVzY3InOid8dTEnLCdmb3J0cmFuX29yZGVyJzpGYWxzZSwnc2hhcGUnOigyLCl9CgcJ"
POLYGRAPHY = (
    '{"lst": [["runner", [{"outputs": {"y": {"values": {"array": "' + _BASE64 + '", "polygraphy_class": "ndarray"}, '
    '"polygraphy_class": "LazyArray"}}, "runtime": 0.1}]]], "polygraphy_class": "RunResults"}\n'
)

_GPU = "program1_network1_0_convolution__blk_Conv_dst0"
FILES = {
    "ieb": ("#6_Convolution__blk_Conv_out0.ieb", IEB, {"_blk_Conv": ONE_TO_SIX}),
    "old ieb": ("#12_Split_a-b_iter3_out1.ieb", OLD_IEB, {"a-b:1": [[1.5, 400]]}),
    "ieb text": ("#6_Eltwise_add_in1.ieb", IEB_TEXT, {"add in1": [[[0.333333, NAN], [1e-7, -INF]]]}),
    "gpu text": (f"{_GPU}.txt", GPU_TEXT, {"_blk_Conv": [[[[1, 2, 3], [4, NAN, 6]]]]}),
    "gpu raw": ("relu_a__b_dst_0.txt", GPU_RAW, {"a__b": [[[[1, 2]], [[3, 4]], [[5, 6]]]]}),
    "gpu binary": (
        f"{_GPU}__f16__1_3_1_2__b_fs_yx_fsv2.bin",
        GPU_BINARY,
        {"_blk_Conv": [[[[1, 2]], [[3, 4]], [[5, 6]]]]},
    ),
    "ort console": (
        "console.log",
        ORT_CONSOLE,
        {
            "ids": [9007199254740993, -2, 3],
            "Q": ONE_TO_SIX,
            "K": [[[0.5, 1.5], [2.5, INF]], [[-0.099975586, 1e-7], [6.5, 7.5]]],
            "V": [[[[1, 2]]], [[[3, 4]]]],
        },
    ),
    "ort nodes": ("nodes.txt", ORT_NODES, {"x": ONE_TO_SIX, "none": [], "top": 1.5, "rest": [[[[-1, NAN]]]]}),
    "cldnn": ("cldnn.log", CLDNN, {"Input": [0.5, 0.25], "conv1": [[[[1, 2, 3], [4, 5, 0.3333333433]]]]}),
    "npy": ("y.npy", NPY, {"y": ONE_TO_SIX}),
    "safetensors": ("all.safetensors", SAFETENSORS, {"y": [[1, -2.5]]}),
    "tensorproto": ("_a_b0.tensorproto", PROTO, {"/a:b0": ONE_TO_SIX}),
    "polygraphy": ("outputs.json", POLYGRAPHY, {"y": [7, 9]}),
}
LOGS = ("ort console", "ort nodes", "cldnn")
TEXTS = [name for name, (_, content, _) in FILES.items() if isinstance(content, str)]
