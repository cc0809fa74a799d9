// Package nn has layers, losses, and the tools that work on a whole model. A model is a plain struct.
package nn

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/fault"
)

// Named is something in a model, and its path from the model's root.
type Named[T any] struct {
	Name  string
	Value T
}

// NamedParams finds a model's parameters, through pointers, structs, slices, arrays, maps and interfaces, exported or
// not. A parameter that is in several places is listed once, at the first.
//
// A path joins field names in snake case, indices and keys with dots: "blocks.0.up_proj.weight". The tag `sherd:"name"`
// renames a field, `sherd:""` adds nothing to the path, like an embedded struct, and `sherd:"-"` skips the field.
func NamedParams(model any) []Named[*sherd.Param] { return walk(model).params }

// Params is NamedParams without the names.
func Params(model any) []*sherd.Param {
	var params []*sherd.Param
	for _, named := range NamedParams(model) {
		params = append(params, named.Value)
	}
	return params
}

// NamedStates finds a model's state variables, as NamedParams does its parameters.
func NamedStates(model any) []Named[*sherd.State] { return walk(model).states }

// NamedModules lists a pointer to each struct in a model, the model first.
func NamedModules(model any) []Named[any] { return walk(model).modules }

// deepest bounds the nesting of a model.
const deepest = 1000

type walker struct {
	params  []Named[*sherd.Param]
	states  []Named[*sherd.State]
	modules []Named[any]
	// seen has what was found under each pointer or map. That is empty until its walk is done.
	seen map[identity]findings
	// tied has, for a parameter in several places, the modules that are repeated with it in all of them.
	tied  map[*sherd.Param]span
	depth int
	// bare has the elements of a Sequential that have no parameter, such as a Func, and so are known only by their place in it.
	bare []Named[*Module]
	// places has every path to a variable, if listsPlaces is set.
	places      []Named[string]
	listsPlaces bool
}

// span is a range of one of the walker's lists.
type span struct{ from, to int }

type findings struct {
	params, modules, places span
	path                    string
}

type identity struct {
	of      reflect.Type
	address uintptr
}

func newWalker() *walker {
	return &walker{seen: map[identity]findings{}, tied: map[*sherd.Param]span{}}
}

func walk(model any) *walker {
	w := newWalker()
	w.visit(reflect.ValueOf(model), "")
	// Errors and collectives speak of parameters by these paths.
	for _, named := range w.params {
		p := bridge.Param(named.Value)
		p.Found(named.Name)
		if within, tied := w.tied[named.Value]; tied {
			var enclosing []*boundary.Module
			for i := within.from; i < within.to; i++ {
				if m := boundary.Find(p.Session(), w.modules[i].Value); m != nil {
					enclosing = append(enclosing, m)
				}
			}
			boundary.Tie(p, enclosing)
		}
	}
	if len(w.params) > 0 {
		for _, place := range w.bare {
			boundary.Of(bridge.Param(w.params[0].Value).Session(), place.Value).Found(place.Name)
		}
	}
	return w
}

func (w *walker) visit(v reflect.Value, path string) {
	if !v.IsValid() || !mayHoldVariables(v.Type()) {
		return
	}
	w.depth++
	if w.depth > deepest {
		fault.Fail("find parameters", "the model is nested more than %d deep", deepest)
	}
	defer func() { w.depth-- }()
	switch v.Kind() {
	case reflect.Pointer, reflect.Map:
		w.visitOnce(v, path)
	case reflect.Interface:
		w.visit(v.Elem(), path)
	case reflect.Struct:
		w.visitStruct(v, path)
	default:
		for i := range v.Len() {
			name, before := join(path, strconv.Itoa(i)), len(w.params)
			w.visit(v.Index(i), name)
			if v.Type() == reflect.TypeFor[Sequential]() && len(w.params) == before {
				w.bare = append(w.bare, Named[*Module]{name, v.Index(i).Addr().Interface().(*Module)})
			}
		}
	}
}

func mayHoldVariables(t reflect.Type) bool {
	isContainer := func(t reflect.Type) bool {
		return t.Kind() == reflect.Slice || t.Kind() == reflect.Array || t.Kind() == reflect.Map
	}
	switch {
	case isContainer(t): // a named one may contain itself
		return isContainer(t.Elem()) && t.Elem().Name() != "" || mayHoldVariables(t.Elem())
	case t.Kind() == reflect.Pointer:
		return t == reflect.TypeFor[*sherd.Param]() || t == reflect.TypeFor[*sherd.State]() || !isOurOwn(t.Elem().PkgPath())
	}
	return t.Kind() == reflect.Struct || t.Kind() == reflect.Interface
}

// isOurOwn reports whether a package's types, such as sessions and optimizers, refer to variables without owning them.
func isOurOwn(pkg string) bool {
	rest, ours := strings.CutPrefix(pkg, reflect.TypeFor[sherd.Param]().PkgPath())
	return ours && (rest == "" || rest == "/optim" || rest == "/dist" || slices.Contains([]string{"/internal/engine", "/internal/shard", "/internal/optstate"}, rest))
}

func (w *walker) visitOnce(v reflect.Value, path string) {
	if v.IsNil() {
		return
	}
	key, params, modules, places := identity{v.Type(), v.Pointer()}, len(w.params), len(w.modules), len(w.places)
	if found, again := w.seen[key]; again {
		w.repeatPlaces(found, path)
		for _, named := range w.params[found.params.from:found.params.to] {
			within := found.modules
			if before, tied := w.tied[named.Value]; tied {
				within = span{max(within.from, before.from), min(within.to, before.to)}
			}
			w.tied[named.Value] = within
		}
		return
	}
	w.seen[key] = findings{}
	switch target := v.Interface().(type) {
	case *sherd.Param:
		w.addParam(path, target)
	case *sherd.State:
		w.states = append(w.states, Named[*sherd.State]{path, target})
		w.addPlace(path, path)
	default:
		if v.Kind() == reflect.Pointer {
			w.visit(v.Elem(), path)
			break
		}
		keys := v.MapKeys()
		slices.SortFunc(keys, func(a, b reflect.Value) int { return cmp.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
		for _, key := range keys {
			w.visit(v.MapIndex(key), join(path, fmt.Sprint(key)))
		}
	}
	w.seen[key] = findings{span{params, len(w.params)}, span{modules, len(w.modules)}, span{places, len(w.places)}, path}
}

func (w *walker) visitStruct(v reflect.Value, path string) {
	isModule, start := v.CanAddr(), len(w.params)
	if isModule {
		w.modules = append(w.modules, Named[any]{path, v.Addr().Interface()})
	} else {
		addressable := reflect.New(v.Type()).Elem()
		addressable.Set(v)
		v = addressable
	}
	for i := range v.NumField() {
		field := v.Type().Field(i)
		name, tagged := field.Tag.Lookup("sherd")
		if !tagged && !field.Anonymous {
			name = snakeCase(field.Name)
		}
		if name != "-" {
			// Reflection hides unexported fields, and a parameter left out would silently never train.
			w.visit(reflect.NewAt(field.Type, v.Field(i).Addr().UnsafePointer()).Elem(), join(path, name))
		}
	}
	if isModule && len(w.params) > start {
		boundary.Of(bridge.Param(w.params[start].Value).Session(), v.Addr().Interface()).Found(path)
	}
}

func join(path, name string) string {
	if path == "" || name == "" {
		return path + name
	}
	return path + "." + name
}

func snakeCase(name string) string {
	var snake []rune
	letters := []rune(name)
	for i, r := range letters {
		if i > 0 && unicode.IsUpper(r) && letters[i-1] != '_' &&
			(!unicode.IsUpper(letters[i-1]) || i+1 < len(letters) && unicode.IsLower(letters[i+1])) {
			snake = append(snake, '_')
		}
		snake = append(snake, unicode.ToLower(r))
	}
	return string(snake)
}
