package nn

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
)

// Quantize freezes the weights of a module's Linear layers and Experts, and stores them in few bits, as [sherd.Param.Quantize]
// does. It leaves those that are tied, such as an output layer that is also the embedding. Add adapters of your own afterwards.
func Quantize(module any, q sherd.Quantization) error {
	return sherd.Try(func() {
		for _, p := range untiedMatrices(module) {
			p.Quantize(q)
		}
	})
}

// untiedMatrices lists the weights of a module's Linear layers and Experts, but for those that are tied.
func untiedMatrices(module any) (weights []*sherd.Param) {
	for _, each := range NamedModules(module) {
		if layer, is := each.Value.(interface{ matrices() []*sherd.Param }); is { // or a module that embeds one
			for _, p := range layer.matrices() {
				if p != nil && !boundary.IsTied(bridge.Param(p)) && !slices.Contains(weights, p) {
					weights = append(weights, p)
				}
			}
		}
	}
	return weights
}

func (l *Linear) matrices() []*sherd.Param {
	if l == nil {
		return nil
	}
	return []*sherd.Param{l.Weight}
}

func (e *Experts) matrices() []*sherd.Param {
	if e == nil {
		return nil
	}
	return []*sherd.Param{e.Up, e.Down}
}

// briefly calls a layer's work on a weight, which if it is quantised stays widened no longer than that.
func briefly(weight *sherd.Param, work func() *sherd.Tensor) *sherd.Tensor {
	if p := bridge.Param(weight); p != nil && p.IsQuantized() {
		return tensor(p.Session().Context().Briefly(func() *engine.Value { return value(work()) }))
	}
	return work()
}

// addParam lists a parameter, or the codes and scales that it is stored as.
func (w *walker) addParam(path string, p *sherd.Param) {
	if core := bridge.Param(p); core.IsQuantized() {
		core.Found(path)
		w.addParam(join(path, "codes"), bridge.PublicParam(core.Quantized().Codes))
		w.addParam(join(path, "scales"), bridge.PublicParam(core.Quantized().Scales))
		return
	}
	w.params = append(w.params, Named[*sherd.Param]{path, p})
	w.addPlace(path, path)
}
