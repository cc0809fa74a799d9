package nv

import (
	"fmt"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/host/nvlib"
	"github.com/sherd-ml/sherd/internal/ir"
)

// CublasLt multiplies matrices.
type CublasLt struct{ library }

// OpenCublasLt loads the library. It needs no context.
func OpenCublasLt() (*CublasLt, error) {
	lib, err := nvlib.Open(nvlib.CublasLt)
	if err != nil {
		return nil, err
	}
	lt := &CublasLt{library{Library: lib}}
	lt.explain = func(status int32) string { return lt.text("cublasLtGetStatusString", status) }
	return lt, nil
}

// Version is such as "13.1.0".
func (lt *CublasLt) Version() string {
	version, _ := lt.invoke("cublasLtGetVersion")
	return dotted(int(version))
}

func dotted(version int) string {
	return fmt.Sprintf("%d.%d.%d", version/10000, version/100%100, version%100)
}

// Multiplier is a handle of cuBLASLt, for one context.
type Multiplier struct {
	lt     *CublasLt
	handle uintptr
}

// NewMultiplier makes a handle.
func (lt *CublasLt) NewMultiplier() (*Multiplier, error) {
	m := &Multiplier{lt: lt}
	if err := lt.call("cublasLtCreate", &m.handle); err != nil {
		return nil, err
	}
	return m, nil
}

// Close frees the handle.
func (m *Multiplier) Close() { m.lt.release("cublasLtDestroy", m.handle) }

// elementTypes has the cudaDataType_t of each dtype that the library multiplies.
var elementTypes = map[ir.DType]int{ir.Float32: 0, ir.Float16: 2, ir.BFloat16: 14, ir.Float8E4M3: 28, ir.Float8E5M2: 29}

// Multiplies reports whether a product may have operands of a dtype.
func Multiplies(dtype ir.DType) bool {
	_, known := elementTypes[dtype]
	return known
}

// Operand is the layout of a batch of row-major matrices. Strides count elements.
type Operand struct {
	DType       ir.DType
	Transposed  bool // what is stored is the transpose
	Pitch, Next int  // from one stored row to the next, and from one matrix to the next
	Alignment   int  // of the first element, in bytes
}

// Product is C[M,N] = A[M,K] B[K,N], summed in float32.
type Product struct {
	Batch, M, N, K int
	A, B, C        Operand
	Accumulate     bool
	Biased         bool // a vector of C's dtype is added to each row; see BiasBy
	FastSums       bool // a sum of FP8 stays in the tensor cores, which keep fewer digits
}

// Algorithm is cublasLtMatmulAlgo_t. It may be stored, for the same version of the library and the same kind of card.
type Algorithm [8]uint64

// Described is a product in the library's terms. The library is column-major, so it gets the transposed product.
type Described struct {
	Product
	*Multiplier
	operation, a, b, c uintptr
}

// Describe prepares a product.
func (m *Multiplier) Describe(p Product) (*Described, error) {
	const (
		compute32F                    = 68
		transposeFirst, transposeLast = 3, 4
		batchCount, batchStride       = 5, 6
		fastSums                      = 25
		epilogue, addsBias            = 7, 4
	)
	d, c := &Described{Product: p, Multiplier: m}, calls{library: &m.lt.library}
	c.do("cublasLtMatmulDescCreate", &d.operation, compute32F, elementTypes[ir.Float32])
	if p.FastSums {
		c.do("cublasLtMatmulDescSetAttribute", d.operation, fastSums, new(int8(1)), 1)
	}
	if p.Biased {
		c.do("cublasLtMatmulDescSetAttribute", d.operation, epilogue, new(uint32(addsBias)), 4)
	}
	layout := func(handle *uintptr, o Operand, rows, cols, transpose int) {
		if o.Transposed {
			rows, cols = cols, rows
			c.do("cublasLtMatmulDescSetAttribute", d.operation, transpose, new(int32(1)), 4)
		}
		c.do("cublasLtMatrixLayoutCreate", handle, elementTypes[o.DType], cols, rows, o.Pitch)
		if p.Batch > 1 {
			c.do("cublasLtMatrixLayoutSetAttribute", *handle, batchCount, new(int32(p.Batch)), 4)
			c.do("cublasLtMatrixLayoutSetAttribute", *handle, batchStride, new(int64(o.Next)), 8)
		}
	}
	layout(&d.a, p.A, p.M, p.K, transposeLast)
	layout(&d.b, p.B, p.K, p.N, transposeFirst)
	layout(&d.c, p.C, p.M, p.N, 0)
	if c.err != nil {
		d.Destroy()
		return nil, c.err
	}
	return d, nil
}

// ScaleBy has later runs of a product in FP8 multiply it by a float32 on the card, or at a null address by nothing.
func (d *Described) ScaleBy(factor uintptr) error {
	const firstScale = 17
	return d.lt.call("cublasLtMatmulDescSetAttribute", d.operation, firstScale, &factor, unsafe.Sizeof(factor))
}

// BiasBy gives later runs of a Biased product their vector, which starts at a multiple of 16 bytes.
func (d *Described) BiasBy(vector uintptr) error {
	const biasPointer = 8
	return d.lt.call("cublasLtMatmulDescSetAttribute", d.operation, biasPointer, &vector, unsafe.Sizeof(vector))
}

// Destroy frees the description.
func (d *Described) Destroy() {
	for _, layout := range []uintptr{d.a, d.b, d.c} {
		if layout != 0 {
			d.lt.release("cublasLtMatrixLayoutDestroy", layout)
		}
	}
	if d.operation != 0 {
		d.lt.release("cublasLtMatmulDescDestroy", d.operation)
	}
}

// verdict is cublasLtMatmulHeuristicResult_t.
type verdict struct {
	algorithm Algorithm
	workspace int64
	status    int32
	_         [5]uint32
}

// Accepts reports whether an algorithm that was chosen for other sizes of these layouts runs these, within a workspace.
func (d *Described) Accepts(how *Algorithm, workspace int64) bool {
	v := new(verdict)
	err := d.lt.call("cublasLtMatmulAlgoCheck", d.handle, d.operation, d.b, d.a, d.c, d.c, how, v)
	return err == nil && v.status == 0 && v.workspace <= workspace
}

// Candidates returns between one and most algorithms, the likely fastest first. All repeat bit for bit.
func (d *Described) Candidates(most int, workspace int64) ([]Algorithm, error) {
	const (
		maxWorkspace, reductionSchemes, firstAlignment = 1, 3, 5
		partsInComputeType                             = 2 // other schemes round partial sums to the result's type
	)
	results := make([]verdict, most)
	var preference uintptr
	var found int32
	if d.Biased { // the library chooses by the vector's alignment, and does not read it
		if err := d.BiasBy(16); err != nil {
			return nil, err
		}
	}
	if err := d.lt.call("cublasLtMatmulPreferenceCreate", &preference); err != nil {
		return nil, err
	}
	defer d.lt.release("cublasLtMatmulPreferenceDestroy", preference)
	c := calls{library: &d.lt.library}
	c.do("cublasLtMatmulPreferenceSetAttribute", preference, maxWorkspace, &workspace, unsafe.Sizeof(workspace))
	c.do("cublasLtMatmulPreferenceSetAttribute", preference, reductionSchemes, new(uint32(partsInComputeType)), 4)
	for i, o := range []Operand{d.B, d.A, d.C, d.C} {
		c.do("cublasLtMatmulPreferenceSetAttribute", preference, firstAlignment+i, new(uint32(o.Alignment)), 4)
	}
	c.do("cublasLtMatmulAlgoGetHeuristic", d.handle, d.operation, d.b, d.a, d.c, d.c, preference, most, results, &found)
	if c.err != nil {
		return nil, c.err
	}
	if found == 0 {
		return nil, fmt.Errorf("cuBLASLt has no algorithm for %+v", d.Product)
	}
	algorithms := make([]Algorithm, found)
	for i := range algorithms {
		algorithms[i] = results[i].algorithm
	}
	return algorithms, nil
}

var zero, one float32 = 0, 1

// Run enqueues the product.
func (d *Described) Run(how *Algorithm, a, b, c, workspace uintptr, workspaceBytes int64, s Stream) error {
	beta := &zero
	if d.Accumulate {
		beta = &one
	}
	return d.lt.call("cublasLtMatmul", d.handle, d.operation, &one, b, d.b, a, d.a, beta, c, d.c, c, d.c,
		how, workspace, workspaceBytes, s)
}
