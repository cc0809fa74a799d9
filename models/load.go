package models

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/format/safetensors"
)

func checkHasWeights(dir string) error {
	if slices.ContainsFunc(safetensors.ModelNames, func(name string) bool { return exists(dir, name) }) {
		return nil
	}
	return fmt.Errorf("%s has no %s; for fresh weights, give %s", dir, safetensors.ModelName, filepath.Join(dir, configName))
}

// stored is a tensor of the model, and its data.
type stored struct {
	fileTensor
	width int
	data  *safetensors.Tensor
	twin  *safetensors.Tensor // a tied output layer that the file holds as well, or nil
	grown bool                // the parameter has more rows than the files

	mu       sync.Mutex
	held     []float32 // of a transposed tensor, the elements from heldFrom on
	heldFrom int
}

// loadWeights has each parameter fill itself from the files. These close when the collector finds no fill left.
func (m *Model) loadWeights(dir string) error {
	reader, err := safetensors.Open(dir)
	if err != nil {
		return err
	}
	parts, err := m.match(reader)
	if err == nil && m.baggage.wrapping != nil {
		err = m.baggage.readProcessors(dir)
	}
	if err != nil {
		reader.Close()
		return fmt.Errorf("%s: %w", dir, err)
	}
	for p, tensors := range parts {
		if tensors[0].grown {
			p.Reset(sherd.InitFunc(tensors[0].fillGrown(dir)))
			continue
		}
		p.Reset(sherd.InitFunc(func(dst []float32, offset int) error {
			return eachShare(dir, tensors, offset, len(dst), func(t *stored, from, to, first int) error { return t.fill(dst[from:to], first) })
		}))
		dtype := verbatimType(tensors)
		bridge.Param(p).Var().Shortcut(dtype, func(dst []byte, offset int) error {
			size := dtype.Size()
			return eachShare(dir, tensors, offset, len(dst)/size, func(t *stored, from, to, first int) error {
				return t.data.ReadRaw(dst[from*size:to*size], int64(t.at+first))
			})
		})
	}
	return nil
}

// eachShare divides count elements of a parameter, from an offset on, among its tensors. Those from..to-1 of the count
// are the tensor's from first on.
func eachShare(dir string, tensors []*stored, offset, count int, read func(t *stored, from, to, first int) error) error {
	for _, t := range tensors {
		start := t.first * t.width
		from, to := max(offset, start), min(offset+count, start+t.rows*t.width)
		if from >= to {
			continue
		}
		if err := read(t, from-offset, to-offset, from-start); err != nil {
			return fmt.Errorf("%s: %w", dir, err)
		}
	}
	return nil
}

// verbatimType is the dtype in which a parameter is its tensors' bytes as they are, or zero if there is none.
func verbatimType(tensors []*stored) sherd.DType {
	dtype := tensors[0].data.DType
	if slices.ContainsFunc(tensors, func(t *stored) bool { return t.transposed || t.twin != nil || t.data.DType != dtype }) {
		return 0
	}
	same, _ := dtype.OfTensor()
	return same
}

// match finds each parameter's tensors, and notes as baggage those that an export must pass on.
func (m *Model) match(reader *safetensors.Reader) (map[*sherd.Param][]*stored, error) {
	if err := m.config.quantization.widen(reader); err != nil {
		return nil, err
	}
	parts, used := map[*sherd.Param][]*stored{}, map[*safetensors.Tensor]bool{}
	files := m.config.family().files
	place, aliases := files.find(reader), strings.NewReplacer(files.aliases...)
	find := func(name string) *safetensors.Tensor {
		data, _ := reader.Tensor(place.of(name))
		if data == nil {
			data, _ = reader.Tensor(place.of(aliases.Replace(name)))
		}
		return data
	}
	for _, forms := range m.names.params {
		found := max(slices.IndexFunc(forms, func(f form) bool { return find(f[0].name) != nil }), 0)
		forms[0], forms[found] = forms[found], forms[0]
	}
	for _, want := range m.fileTensors() {
		t := &stored{fileTensor: want, width: want.width(), data: find(want.name)}
		wasTied := m.config.Tied || m.lora != nil && m.lora.unties
		if wasTied && want.name == headName && t.data == nil {
			t.data = find(files.tokensName())
		}
		if wasTied && want.param == m.tokens.Weight {
			t.twin = find(headName)
			if t.data == nil {
				t.data, t.twin = t.twin, nil
			}
		}
		used[t.data], used[t.twin] = true, true
		if m.score != nil && want.param == m.score.Weight {
			used[find(headName)] = true
		}
		if m.lora.replaces(want.param) || m.freshScore && want.name == scoreName {
			continue
		}
		m.allowGrowth(t)
		if err := t.check(place, m.config.quantization); err != nil {
			return nil, err
		}
		parts[want.param] = append(parts[want.param], t)
	}
	m.baggage = baggage{wrapping: m.config.wrapping, place: place}
	for _, data := range reader.Tensors() {
		rest, within := strings.CutPrefix(data.Name, place.base)
		name := data.Name
		if within {
			name = files.base + rest
		}
		switch {
		case used[data] || within && files.derived.MatchString(name):
		case !within && m.config.wrapping != nil || files.unused != nil && files.unused(m.config, name):
			m.baggage.tensors = append(m.baggage.tensors, data)
		default:
			return nil, fmt.Errorf("the weights have %q, for which the config has no place", data.Name)
		}
	}
	return parts, nil
}

func (t *stored) check(place filePlace, q quantization) error {
	if t.data == nil {
		return fmt.Errorf("the weights lack %s", place.of(t.name))
	}
	if q.method == methodMXFP4 && t.data.IsWidened() { // which is the transpose of what the plain name would hold
		if !t.transposed || len(t.dims) != 3 {
			return fmt.Errorf("%s is MXFP4, which is implemented only for experts that are stored transposed", t.data.Name)
		}
		t.transposed, t.dims = false, []int{t.dims[0], t.dims[2], t.dims[1]}
	}
	if q.method == methodBitsAndBytes && t.data.IsWidened() && t.dims == nil { // it turns transposed layers into linear ones
		t.transposed = false
	}
	err := checkStored(t.data, t.shape())
	if err == nil && t.twin != nil {
		err = checkStored(t.twin, t.shape())
	}
	return err
}

func checkStored(data *safetensors.Tensor, shape []int) error {
	if !slices.Contains([]safetensors.DType{safetensors.F32, safetensors.F16, safetensors.BF16}, data.DType) {
		return fmt.Errorf("%s is %s, but only F32, F16 and BF16 are implemented without a quantization_config", data.Name, data.DType)
	}
	if !slices.Equal(data.Shape, shape) {
		return fmt.Errorf("%s has the shape %v, but the config needs %v", data.Name, data.Shape, shape)
	}
	return nil
}

// fill writes the tensor's elements from an index on.
func (t *stored) fill(dst []float32, from int) error {
	if t.transposed {
		return t.readTransposed(dst, from)
	}
	if err := t.data.ReadFloat32(dst, int64(t.at+from)); err != nil || t.twin == nil {
		return err
	}
	other := make([]float32, len(dst))
	if err := t.twin.ReadFloat32(other, int64(from)); err != nil {
		return err
	}
	if !sameFloats(dst, other) {
		return fmt.Errorf("tie_word_embeddings is true, but %s differs from %s; set it to false", t.twin.Name, t.data.Name)
	}
	return nil
}

// readTransposed reads this rank's rows, which are columns of the file's tensor, all at once: a piece of them would
// need as many reads as the whole, one from each row of the file. They are dropped with the parameter's fill.
func (t *stored) readTransposed(dst []float32, from int) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if from < t.heldFrom || from+len(dst) > t.heldFrom+len(t.held) {
		own := bridge.Param(t.param).Var().Extent()
		if own.Box != nil { // its rows may lie anywhere
			own.Start, own.Count = 0, t.rows*t.width
		}
		start := own.Start - t.first*t.width
		first, end := max(min(start, from), 0)/t.width, min((max(start+own.Count, from+len(dst))-1)/t.width+1, t.rows)
		held, err := t.readColumns(first, end-first)
		if err != nil {
			return err
		}
		t.held, t.heldFrom = held, first*t.width
	}
	copy(dst, t.held[from-t.heldFrom:])
	if len(dst) == len(t.held) { // an export reads it once and whole, and leaves the fill in place
		t.held = nil
	}
	return nil
}

// readColumns returns columns of the file's tensor as rows.
func (t *stored) readColumns(first, count int) ([]float32, error) {
	const band = 32 // rows of the file that are transposed together, so that writes fill whole cache lines
	columns, runs := make([]float32, count*t.width), make([]float32, band*count)
	for top := 0; top < t.width; top += band {
		height := min(band, t.width-top)
		for i := range height {
			if err := t.data.ReadFloat32(runs[i*count:][:count], int64(t.at+(top+i)*t.rows+first)); err != nil {
				return nil, err
			}
		}
		transposeInto(columns, runs[:height*count], top, count)
	}
	return columns, nil
}
