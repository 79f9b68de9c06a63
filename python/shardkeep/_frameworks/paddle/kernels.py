"""The side stream's two kernels, as PTX, which the driver compiles for whatever GPU it has."""

import numpy as np

from shardkeep.adapters import Device

# Elements that lie in planes of rows on the device, and end to end in the staging buffer.
BOX = np.dtype(
    [
        ("address", "<u8"),
        ("staged", "<u8"),
        ("plane_stride", "<i8"),
        ("row_stride", "<i8"),
        ("size", "<u4"),
        ("plane_size", "<u4"),
        ("row_size", "<u4"),
        ("is_upload", "<u4"),
    ]
)
BOXES = 80  # In one launch. A kernel's arguments may have 4 KiB.
COPY_THREADS, DIGEST_THREADS = 256, 32  # In a block.

# copy_boxes(boxes): the blocks with ctaid.x = n share the bytes of box n, one byte for each thread
# at a time.
# digest_rows(words, weights, sums): block n adds the weighted words of row n to sums[n].
PTX = f"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry copy_boxes(.param .align 8 .b8 boxes[{BOXES * BOX.itemsize}])
{{
    .reg .pred %is_done, %is_up;
    .reg .b16 %byte;
    .reg .b32 %number, %size, %plane_size, %row_size, %way, %block, %blocks, %thread, %at, %step;
    .reg .b32 %plane, %in_plane, %row, %in_row;
    .reg .b64 %box, %wide, %address, %staged, %plane_stride, %row_stride, %strided, %dense;
    .reg .b64 %from, %to;

    mov.u32 %number, %ctaid.x;
    mul.wide.u32 %wide, %number, {BOX.itemsize};
    mov.u64 %box, boxes;
    add.s64 %box, %box, %wide;
    ld.param.u64 %address, [%box+0];
    ld.param.u64 %staged, [%box+8];
    ld.param.u64 %plane_stride, [%box+16];
    ld.param.u64 %row_stride, [%box+24];
    ld.param.u32 %size, [%box+32];
    ld.param.u32 %plane_size, [%box+36];
    ld.param.u32 %row_size, [%box+40];
    ld.param.u32 %way, [%box+44];
    setp.ne.u32 %is_up, %way, 0;
    mov.u32 %block, %ctaid.y;
    mov.u32 %blocks, %nctaid.y;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %at, %block, {COPY_THREADS}, %thread;
    mul.lo.u32 %step, %blocks, {COPY_THREADS};
NEXT_BYTE:
    setp.ge.u32 %is_done, %at, %size;
    @%is_done ret;
    div.u32 %plane, %at, %plane_size;
    rem.u32 %in_plane, %at, %plane_size;
    div.u32 %row, %in_plane, %row_size;
    rem.u32 %in_row, %in_plane, %row_size;
    cvt.u64.u32 %wide, %plane;
    mad.lo.s64 %strided, %wide, %plane_stride, %address;
    cvt.u64.u32 %wide, %row;
    mad.lo.s64 %strided, %wide, %row_stride, %strided;
    cvt.u64.u32 %wide, %in_row;
    add.s64 %strided, %strided, %wide;
    cvt.u64.u32 %wide, %at;
    add.s64 %dense, %staged, %wide;
    selp.b64 %from, %dense, %strided, %is_up;
    selp.b64 %to, %strided, %dense, %is_up;
    ld.u8 %byte, [%from+0];
    st.u8 [%to+0], %byte;
    add.u32 %at, %at, %step;
    bra NEXT_BYTE;
}}

.visible .entry digest_rows(.param .u64 words, .param .u64 weights, .param .u64 sums)
{{
    .reg .pred %has_more;
    .reg .b32 %row, %at, %word;
    .reg .b64 %words, %weights, %sums, %place, %wide, %weight, %sum;

    ld.param.u64 %words, [words+0];
    ld.param.u64 %weights, [weights+0];
    ld.param.u64 %sums, [sums+0];
    mov.u32 %row, %ctaid.x;
    mad.wide.u32 %words, %row, {Device.DIGEST_ROW}, %words;
    mad.wide.u32 %sums, %row, 8, %sums;
    mov.u32 %at, %tid.x;
    mov.u64 %sum, 0;
NEXT_WORD:
    mad.wide.u32 %place, %at, 4, %words;
    ld.u32 %word, [%place+0];
    cvt.s64.s32 %wide, %word;
    mad.wide.u32 %place, %at, 8, %weights;
    ld.u64 %weight, [%place+0];
    mad.lo.s64 %sum, %wide, %weight, %sum;
    add.u32 %at, %at, {DIGEST_THREADS};
    setp.lt.u32 %has_more, %at, {Device.DIGEST_ROW // 4};
    @%has_more bra NEXT_WORD;
    red.add.u64 [%sums+0], %sum;
    ret;
}}
"""
