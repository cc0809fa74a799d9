package torchsave

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

// finder collects the tensors among the values of a pickle.
type finder struct {
	file     io.ReaderAt
	storages map[string]extent
	tensors  []Tensor
	names    map[string]bool
	steps    int
	room     int64 // for the bytes of tensors, which may share or repeat what is stored
}

// spend bounds the work, since a pickle may refer to one value from many places.
func (f *finder) spend(steps int) error {
	f.steps += steps
	if f.steps > 4*maxSteps {
		return errors.New("its values refer to each other too often")
	}
	return nil
}

func (f *finder) walk(value any, path []string) error {
	o, _ := value.(*object)
	switch {
	case o == nil:
		return nil
	case len(path) > maxDepth:
		return fmt.Errorf("its values are nested more than %d deep", maxDepth)
	case strings.HasPrefix(string(o.class), "torch.") && strings.Contains(string(o.class), "._rebuild_"):
		return f.add(o, strings.Join(path, "."))
	}
	pairs := slices.Concat(o.pairs, moduleEntries(o))
	if o.class == "collections.OrderedDict" { // Python 2 passes the entries to the constructor
		for _, entry := range elements(at(o.args, 0)) {
			pairs = append(pairs, at(elements(entry), 0), at(elements(entry), 1))
		}
	}
	if err := f.spend(len(pairs) + len(o.list) + len(pairsOf(o.state)) + len(unsaved(o))); err != nil {
		return err
	}
	for pair := range slices.Chunk(pairs, 2) {
		key, isText := pair[0].(string)
		if n, ok := pair[0].(int64); ok {
			key = strconv.FormatInt(n, 10)
		} else if !isText {
			continue
		}
		if err := f.walk(pair[1], append(path, key)); err != nil {
			return err
		}
	}
	for i, element := range o.list {
		if err := f.walk(element, append(path, strconv.Itoa(i))); err != nil {
			return err
		}
	}
	return nil
}

// moduleEntries has what state_dict() would take from an nn.Module that was saved whole. Any other object has none.
func moduleEntries(o *object) []any {
	if o.state == nil {
		return nil
	}
	isLeftOut := map[any]bool{}
	for _, name := range unsaved(o) {
		isLeftOut[name] = true
	}
	pairs := slices.Concat(pairsOf(lookUp(o.state, "_parameters")), pairsOf(lookUp(o.state, "_buffers")), pairsOf(lookUp(o.state, "_modules")))
	for pair := range slices.Chunk(pairs, 2) {
		if isLeftOut[pair[0]] {
			pair[1] = nil
		}
	}
	return pairs
}

// unsaved names the buffers of a module that are no part of its state_dict. Before protocol 4, a set is a call on a list.
func unsaved(module *object) []any {
	set, _ := lookUp(module.state, "_non_persistent_buffers_set").(*object)
	if set != nil && set.class != "" {
		return elements(at(set.args, 0))
	} else if set != nil {
		return set.list
	}
	return nil
}

func pairsOf(value any) []any {
	if o, ok := value.(*object); ok {
		return o.pairs
	}
	return nil
}

func lookUp(dict any, key string) any {
	for pair := range slices.Chunk(pairsOf(dict), 2) {
		if pair[0] == key {
			return pair[1]
		}
	}
	return nil
}

func (f *finder) add(o *object, name string) error {
	switch {
	case len(name) > maxName:
		return fmt.Errorf("the name %.99q has more than %d bytes", name, maxName)
	case f.names[name]:
		return fmt.Errorf("two tensors have the name %q", name)
	}
	t, err := f.tensor(o)
	if err != nil {
		return fmt.Errorf("tensor %q: %w", name, err)
	}
	t.Name, f.names[name] = name, true
	f.tensors = append(f.tensors, t)
	return f.spend(32)
}

type elementType struct {
	name  string
	bytes int64
}

// storageTypes has the classes of storages, and the dtypes that have no class and so view a storage of bytes.
var storageTypes = map[global]elementType{
	"torch.FloatStorage": {"F32", 4}, "torch.HalfStorage": {"F16", 2}, "torch.BFloat16Storage": {"BF16", 2}, "torch.DoubleStorage": {"F64", 8},
	"torch.LongStorage": {"I64", 8}, "torch.IntStorage": {"I32", 4}, "torch.ShortStorage": {"I16", 2}, "torch.CharStorage": {"I8", 1},
	"torch.ByteStorage": {"U8", 1}, "torch.BoolStorage": {"BOOL", 1}, "torch.ComplexFloatStorage": {"C64", 8}, "torch.storage.UntypedStorage": {"U8", 1},
	"torch.float8_e4m3fn": {"F8_E4M3", 1}, "torch.float8_e5m2": {"F8_E5M2", 1}, "torch.float8_e8m0fnu": {"F8_E8M0", 1},
	"torch.uint16": {"U16", 2}, "torch.uint32": {"U32", 4}, "torch.uint64": {"U64", 8},
}

var errDamaged = errors.New("its description is damaged")

// tensor reads the arguments of one of PyTorch's functions that rebuild a tensor.
func (f *finder) tensor(o *object) (Tensor, error) {
	class, args := o.class, o.args
	if inner, ok := at(args, 0).(*object); ok && strings.HasPrefix(string(class), "torch._utils._rebuild_parameter") {
		class, args = inner.class, inner.args
	}
	if class == "torch._tensor._rebuild_from_type_v2" || class == "torch._tensor._rebuild_from_type" { // it has attributes, or is of a subclass
		class, _ = at(args, 0).(global)
		args = elements(at(args, 2))
	}
	// The arguments are the storage, the offset, the shape, the strides, two for autograd, in v3 the dtype, and flags.
	storage, _ := at(args, 0).(*object)
	if !slices.Contains([]global{"torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"}, class) {
		return Tensor{}, fmt.Errorf("it is made by %q, but only plain, dense tensors are read", class)
	} else if storage == nil || storage.class != persistent {
		return Tensor{}, errDamaged
	}
	kind, _ := at(storage.args, 1).(global)
	flags := at(args, 6)
	if class == "torch._utils._rebuild_tensor_v3" {
		kind, _ = at(args, 6).(global)
		flags = at(args, 7)
	}
	element, isKnown := storageTypes[kind]
	key, _ := at(storage.args, 2).(string)
	stored, isStored := f.storages[key]
	switch {
	case !isKnown:
		return Tensor{}, fmt.Errorf("its type %q is not supported", kind)
	case !isStored:
		return Tensor{}, fmt.Errorf("its storage %.99q is missing", key)
	case len(pairsOf(flags)) > 0:
		return Tensor{}, errors.New("it is a negated or conjugated view; save it after resolve_neg() and resolve_conj()")
	}
	offsets := []any{at(args, 1), int64(0)}
	if part := elements(at(storage.args, 5)); part != nil { // before PyTorch 1.0, a storage could be a part of another
		offsets[1] = at(part, 1)
	}
	v, err := newView(f.file, stored, element.bytes, offsets, elements(at(args, 2)), elements(at(args, 3)))
	if err != nil {
		return Tensor{}, err
	}
	f.room -= max(v.bytes, v.stored.Size())
	if f.room < 0 {
		return Tensor{}, errors.New("with it, the tensors repeat the file's bytes more than 256 times")
	}
	return Tensor{DType: element.name, Shape: v.shape, Data: v.reader()}, nil
}
