package sherd

import (
	"math"
	"reflect"

	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/internal/place"
)

// Element is a Go type that tensors are made from. float64 becomes Float32, and int becomes Int64.
type Element interface {
	~float32 | ~float64 | ~int32 | ~int64 | ~int | ~bool
}

// From makes a tensor from a copy of data, in row-major order. With no dimensions it is a vector.
// In a compiled call the data is an input, so new data compiles nothing.
func From[T Element](s *Session, data []T, dims ...int) *Tensor {
	if len(dims) == 0 {
		dims = []int{len(data)}
	}
	shape := operand.Shape("from", dims)
	if shape.Elements() != len(data) {
		fault.Fail("from", "the shape %s has %d elements, but the data has %d", shape, shape.Elements(), len(data))
	}
	return from(s, data, shape)
}

// Scalar makes a tensor with no dimensions. In a compiled call, a new value compiles nothing.
func Scalar[T Element](s *Session, x T) *Tensor { return from(s, []T{x}, ir.Shape{}) }

func from[T Element](s *Session, data []T, shape ir.Shape) *Tensor {
	dtype, bytes := Int64, engine.Bytes(data)
	switch element := reflect.TypeFor[T](); {
	case element.Kind() == reflect.Float64:
		narrow := make([]float32, len(data))
		for i := range narrow {
			narrow[i] = float32(engine.Reinterpret[float64](data)[i])
		}
		dtype, bytes = Float32, engine.Bytes(narrow)
	case element.Kind() == reflect.Float32:
		dtype = Float32
	case element.Kind() == reflect.Bool:
		dtype = Bool
	case element.Size() == 4:
		dtype = Int32
	}
	return tensor(place.NoteSource(s.context().From(ir.Type{DType: dtype, Shape: shape}, bytes), bytes))
}

// Zeros makes a tensor of zeros.
func Zeros(s *Session, dtype DType, dims ...int) *Tensor {
	return tensor(s.context().Full(dtype, operand.Shape("zeros", dims), 0))
}

// Ones makes a tensor of ones.
func Ones(s *Session, dtype DType, dims ...int) *Tensor {
	return tensor(s.context().Full(dtype, operand.Shape("ones", dims), 1))
}

// Full makes a tensor of one value.
func Full(s *Session, dtype DType, value float64, dims ...int) *Tensor {
	if !ir.IsKnown(dtype) {
		fault.Fail("full", "unknown dtype")
	}
	if dtype.IsInt() && !holds(dtype, math.Trunc(value)) {
		fault.Fail("full", "%s cannot hold %v", dtype, value)
	}
	c := s.context()
	return tensor(c.Broadcast(c.Scalar(dtype, value), operand.Shape("full", dims)))
}

// Arange makes the Int32 vector 0, 1, ..., n-1.
func Arange(s *Session, n int) *Tensor {
	return tensor(s.context().With(ir.Iota, ir.Attrs{Shape: operand.Shape("arange", []int{n})}))
}

// Rand draws Float32 numbers uniformly from [0, 1).
func Rand(s *Session, dims ...int) *Tensor {
	c, shape := s.context(), operand.Shape("rand", dims)
	ids, seed0, seed1 := draw.Next(c, shape)
	return tensor(c.With(ir.Uniform, ir.Attrs{Shape: shape}, ids, seed0, seed1))
}

// RandNormal draws Float32 numbers from the standard normal distribution.
func RandNormal(s *Session, dims ...int) *Tensor {
	c, u, v := s.context(), Rand(s, dims...).value(), Rand(s, dims...).value()
	radius := c.Do(ir.Sqrt, c.Scale(c.Do(ir.Log, c.Sub(c.Like(u, 1), u)), -2))
	return tensor(c.Mul(radius, c.Do(ir.Cos, c.Scale(v, 2*math.Pi))))
}

// Dropout zeroes each element with a probability in [0, 1), and scales the others to keep the mean.
func (t *Tensor) Dropout(rate float64) *Tensor {
	c := contextOf("dropout", t)
	if !(rate >= 0 && float32(rate) < 1) {
		t.fail("dropout", nil, "the rate %v is outside [0, 1)", rate)
	}
	ids, seed0, seed1 := draw.Next(c, t.of().Shape)
	return tensor(c.Do(ir.Dropout, t.value(), ids, seed0, seed1, c.Scalar(Float32, rate)))
}
