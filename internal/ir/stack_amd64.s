#include "go_asm.h"
#include "textflag.h"

// func returnAddresses(into *stack)
TEXT ·returnAddresses(SB), NOSPLIT|NOFRAME, $0-8
	MOVQ into+0(FP), DI
	MOVQ $const_stackDepth, CX
	MOVQ BP, SI

	// A goroutine begins with the bounds of its stack. The chain leaves them at its end, or at a call from C.
	MOVQ (TLS), AX
	MOVQ 0(AX), R8
	MOVQ 8(AX), R9
	SUBQ $16, R9

next:
	CMPQ SI, R8
	JB   done
	CMPQ SI, R9
	JA   done
	MOVQ 8(SI), AX
	MOVQ AX, (DI)
	MOVQ (SI), SI
	ADDQ $8, DI
	DECQ CX
	JNZ  next

done:
	RET
