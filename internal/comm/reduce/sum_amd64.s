#include "textflag.h"

// DI is the destination, SI the CX sources, AX the offset and DX its end, R10 the wish for a mean, Y14 its divisor.
#define DIVISOR \
	VCVTSI2SSQ   CX, X14, X14 \
	VBROADCASTSS X14, Y14

#define DIVIDE \
	VDIVPS Y14, Y0, Y0 \
	VDIVPS Y14, Y1, Y1 \
	VDIVPS Y14, Y2, Y2 \
	VDIVPS Y14, Y3, Y3

#define SPLAT(value, x, y) \
	MOVL         $value, R8 \
	VMOVD        R8, x      \
	VPBROADCASTD x, y

// WIDEN loads 16 bfloat16 values as the float32 values of the even and of the odd ones.
#define WIDEN(offset, even, odd) \
	VMOVDQU offset(R8)(AX*1), odd \
	VPSLLD  $16, odd, even        \
	VPAND   Y13, odd, odd

// ROUND leaves the nearest bfloat16 in the high half of each lane. A NaN that comes of adding bfloat16 values has
// a low half of zero, so it stays a NaN.
#define ROUND(y) \
	VPSRLD $16, y, Y8  \
	VPAND  Y12, Y8, Y8 \
	VPADDD Y11, y, y   \
	VPADDD Y8, y, y

#define NARROW(offset, even, odd) \
	ROUND(even)             \
	ROUND(odd)              \
	VPSRLD  $16, even, even \
	VPAND   Y13, odd, odd   \
	VPOR    even, odd, odd  \
	VMOVDQU odd, offset(DI)(AX*1)

TEXT ·sumFloat32(SB), NOSPLIT, $0-41
	MOVQ    dst+0(FP), DI
	MOVQ    sources+8(FP), SI
	MOVQ    n+16(FP), CX
	MOVQ    from+24(FP), AX
	MOVQ    to+32(FP), DX
	MOVBQZX mean+40(FP), R10
	DIVISOR

group:
	MOVQ    (SI), R8
	VMOVUPS (R8)(AX*1), Y0
	VMOVUPS 32(R8)(AX*1), Y1
	VMOVUPS 64(R8)(AX*1), Y2
	VMOVUPS 96(R8)(AX*1), Y3
	MOVQ    $1, BX
	JMP     more

add:
	MOVQ   (SI)(BX*8), R8
	VADDPS (R8)(AX*1), Y0, Y0
	VADDPS 32(R8)(AX*1), Y1, Y1
	VADDPS 64(R8)(AX*1), Y2, Y2
	VADDPS 96(R8)(AX*1), Y3, Y3
	INCQ   BX

more:
	CMPQ  BX, CX
	JLT   add
	TESTQ R10, R10
	JZ    store
	DIVIDE

store:
	VMOVUPS Y0, (DI)(AX*1)
	VMOVUPS Y1, 32(DI)(AX*1)
	VMOVUPS Y2, 64(DI)(AX*1)
	VMOVUPS Y3, 96(DI)(AX*1)
	ADDQ    $128, AX
	CMPQ    AX, DX
	JLT     group
	VZEROUPPER
	RET

TEXT ·sumBFloat16(SB), NOSPLIT, $0-41
	MOVQ    dst+0(FP), DI
	MOVQ    sources+8(FP), SI
	MOVQ    n+16(FP), CX
	MOVQ    from+24(FP), AX
	MOVQ    to+32(FP), DX
	MOVBQZX mean+40(FP), R10
	DIVISOR
	SPLAT(0xffff0000, X13, Y13)
	SPLAT(1, X12, Y12)
	SPLAT(0x7fff, X11, Y11)

group:
	MOVQ (SI), R8
	WIDEN(0, Y0, Y1)
	WIDEN(32, Y2, Y3)
	MOVQ $1, BX
	JMP  more

add:
	MOVQ   (SI)(BX*8), R8
	WIDEN(0, Y4, Y5)
	WIDEN(32, Y6, Y7)
	VADDPS Y4, Y0, Y0
	VADDPS Y5, Y1, Y1
	VADDPS Y6, Y2, Y2
	VADDPS Y7, Y3, Y3
	INCQ   BX

more:
	CMPQ  BX, CX
	JLT   add
	TESTQ R10, R10
	JZ    store
	DIVIDE

store:
	NARROW(0, Y0, Y1)
	NARROW(32, Y2, Y3)
	ADDQ $64, AX
	CMPQ AX, DX
	JLT  group
	VZEROUPPER
	RET
