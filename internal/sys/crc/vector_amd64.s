#include "textflag.h"

// vector_amd64.go explains the method. Y0 to Y3 hold the running row, Y4 to Y7 the row at SI, and Y8 the factors.

// START sets the running row to the first one, with its first 32 bits inverted as CRC-32C requires.
#define START \
	MOVL    $-1, AX;    \
	VMOVD   AX, X0;     \
	VPXOR   Y4, Y0, Y0; \
	VMOVDQA Y5, Y1;     \
	VMOVDQA Y6, Y2;     \
	VMOVDQA Y7, Y3

// LOAD reads the row at SI. A prefetch never faults, so it may go beyond the data.
#define LOAD \
	PREFETCHT1 4096(SI);   \
	PREFETCHT1 4160(SI);   \
	VMOVDQU    (SI), Y4;   \
	VMOVDQU    32(SI), Y5; \
	VMOVDQU    64(SI), Y6; \
	VMOVDQU    96(SI), Y7; \
	ADDQ       $128, SI

#define STORE \
	VMOVNTDQ Y4, (DI);   \
	VMOVNTDQ Y5, 32(DI); \
	VMOVNTDQ Y6, 64(DI); \
	VMOVNTDQ Y7, 96(DI); \
	ADDQ     $128, DI

#define FOLD(running, next) \
	VPCLMULQDQ $0x00, Y8, running, Y9;      \
	VPCLMULQDQ $0x11, Y8, running, running; \
	VPXOR      next, Y9, Y9;                \
	VPXOR      Y9, running, running

#define FOLD_ROW FOLD(Y0, Y4); FOLD(Y1, Y5); FOLD(Y2, Y6); FOLD(Y3, Y7)

#define REDUCE(running) \
	VMOVDQU running, (SP); \
	CRC32Q  (SP), AX;      \
	CRC32Q  8(SP), AX;     \
	CRC32Q  16(SP), AX;    \
	CRC32Q  24(SP), AX

// FINISH leaves the CRC of the running row in AX.
#define FINISH \
	XORL AX, AX;                                    \
	REDUCE(Y0); REDUCE(Y1); REDUCE(Y2); REDUCE(Y3); \
	NOTL AX;                                        \
	VZEROUPPER

// func sumRows(factors *[2]uint64, data *byte, rows int) uint32
TEXT ·sumRows(SB), NOSPLIT, $32-28
	MOVQ           factors+0(FP), AX
	MOVQ           data+8(FP), SI
	MOVQ           rows+16(FP), CX
	VBROADCASTI128 (AX), Y8
	LOAD
	START
	JMP            next

row:
	LOAD
	FOLD_ROW

next:
	DECQ CX
	JNZ  row
	FINISH
	MOVL AX, ret+24(FP)
	RET

// func copyRows(factors *[2]uint64, to, data *byte, rows int) uint32
TEXT ·copyRows(SB), NOSPLIT, $32-36
	MOVQ           factors+0(FP), AX
	MOVQ           to+8(FP), DI
	MOVQ           data+16(FP), SI
	MOVQ           rows+24(FP), CX
	VBROADCASTI128 (AX), Y8
	LOAD
	STORE
	START
	JMP            next

row:
	LOAD
	STORE
	FOLD_ROW

next:
	DECQ CX
	JNZ  row

	// Only a fence orders stores that bypass the cache before later ones.
	SFENCE
	FINISH
	MOVL AX, ret+32(FP)
	RET

// func hasVPCLMULQDQ() bool
TEXT ·hasVPCLMULQDQ(SB), NOSPLIT, $0-1
	MOVL  $7, AX
	XORL  CX, CX
	CPUID
	BTL   $10, CX
	SETCS ret+0(FP)
	RET
