package sherd

import "sync"

// term is an element along an axis, and its weight in a result.
type term struct {
	place  int
	weight float64
}

// mixture has the terms of each result along an axis of some length, as tables [most, results]. A result with fewer terms than
// others repeats its last place with a weight of zero.
type mixture struct {
	length, results, most int
	places                []int32
	weights               []float32
	isRagged              bool
	transposed            func() *mixture // the results that each element is a term of
}

func newMixture(results [][]term, length int) *mixture {
	x := &mixture{length: length, results: len(results), most: 1}
	for _, terms := range results {
		x.most = max(x.most, len(terms))
	}
	x.places, x.weights = make([]int32, x.most*x.results), make([]float32, x.most*x.results)
	for result, terms := range results {
		var last term
		for i := range x.most {
			last.weight = 0
			if i < len(terms) {
				last = terms[i]
			}
			x.places[i*x.results+result], x.weights[i*x.results+result] = int32(last.place), float32(last.weight)
		}
		x.isRagged = x.isRagged || len(terms) < x.most
	}
	x.transposed = sync.OnceValue(func() *mixture {
		sources := make([][]term, length)
		for result, terms := range results {
			for _, each := range terms {
				sources[each.place] = append(sources[each.place], term{result, each.weight})
			}
		}
		return newMixture(sources, len(results))
	})
	return x
}

// isMean reports whether the one result is the mean of all the elements.
func (x *mixture) isMean() bool {
	isMean := x.results == 1 && x.most == x.length
	for i := 0; isMean && i < x.most; i++ {
		isMean = int(x.places[i]) == i && x.weights[i] == float32(1/float64(x.length))
	}
	return isMean
}

func (x *mixture) tables(s *Session) (places, weights *Tensor) {
	return From(s, x.places, x.most, x.results), From(s, x.weights, x.most, x.results)
}

// mixtures keeps recent ones, since a compiled function asks for its own in every call.
var mixtures struct {
	sync.Mutex
	known map[any]*mixture
	terms int
}

// mixtureFor returns the mixture that a key names, and asks for its terms only if it is new.
func mixtureFor(key any, length int, terms func() [][]term) *mixture {
	const mostTerms, overhead = 1 << 22, 256
	mixtures.Lock()
	defer mixtures.Unlock()
	x := mixtures.known[key]
	if x == nil {
		x = newMixture(terms(), length)
		if mixtures.known == nil || mixtures.terms > mostTerms {
			mixtures.known, mixtures.terms = map[any]*mixture{}, 0
		}
		mixtures.known[key], mixtures.terms = x, mixtures.terms+len(x.places)+length+overhead
	}
	return x
}
