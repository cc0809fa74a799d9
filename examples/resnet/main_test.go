package main

import (
	"bytes"
	"image"
	"image/jpeg"
	"image/png"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/examples/internal/vision"
	"github.com/sherd-ml/sherd/examples/internal/vision/oracle"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

func trainOn(ranks int, set vision.Settings) (losses []float32, err error) {
	err = dist.Local(ranks, sherd.Options{Seed: 1}, func(_ *sherd.Session, world *dist.Group) error {
		all, err := vision.Train(world, build, set)
		for i := 0; i < len(all) && world.Rank() == 0; i++ {
			losses = append(losses, float32(all[i]))
		}
		return err
	})
	return losses, err
}

func TestTrainsOnAFolderAlikeOnAnyRanks(t *testing.T) {
	set := vision.Settings{Data: t.TempDir(), Steps: 3, Batch: 3}
	write := func(name string, content []byte) {
		testkit.Must(t, os.MkdirAll(filepath.Dir(filepath.Join(set.Data, name)), 0o777))
		testkit.Must(t, os.WriteFile(filepath.Join(set.Data, name), content, 0o666))
	}
	refuses := func(cause string) {
		if _, err := trainOn(1, set); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
	grey, clear := image.NewGray(image.Rect(0, 0, 50, 30)), image.NewNRGBA(image.Rect(0, 0, 7, 9))
	for i := range clear.Pix {
		grey.Pix[5*i], clear.Pix[i] = uint8(i), uint8(i*i)
	}
	var photo, drawing bytes.Buffer
	testkit.Must(t, jpeg.Encode(&photo, grey, nil))
	testkit.Must(t, png.Encode(&drawing, clear))
	write("cats/1.JPG", photo.Bytes())
	refuses("two classes")
	write("dogs/notes.txt", nil)
	refuses("has no file")
	write("dogs/2020/1.png", drawing.Bytes())
	write("dogs/2.png", photo.Bytes()) // misnamed
	write("dogs/._2.png", nil)
	write(".cache/1.png", nil)
	write("dogs/3.HEIC", nil)
	refuses("3.HEIC")
	testkit.Must(t, os.Remove(filepath.Join(set.Data, "dogs", "3.HEIC")))
	set.Out = t.TempDir()
	one, err := trainOn(1, set)
	testkit.Must(t, err)
	two, err := trainOn(2, set)
	testkit.Must(t, err)
	testkit.Close(t, "the losses on two ranks", two, one, 1e-3)
	if one[2] > one[0] {
		t.Errorf("the losses are %v", one)
	}
	var saved struct {
		Classes []string `json:"label_names"`
	}
	if err := vision.ReadJSON(set.Out, "config.json", &saved); err != nil || strings.Join(saved.Classes, " ") != "cats dogs" {
		t.Errorf("the saved classes are %q, with %v", saved.Classes, err)
	}
	// This Exif segment says that the camera lay on its side.
	turned := "\xff\xd8\xff\xe1\x00\x22Exif\x00\x00MM\x00\x2a\x00\x00\x00\x08\x00\x01\x01\x12\x00\x03\x00\x00\x00\x01\x00\x06\x00\x00\x00\x00\x00\x00"
	write("cats/1.JPG", append([]byte(turned), photo.Bytes()[2:]...))
	if other, err := trainOn(1, set); err != nil || other[0] == one[0] {
		t.Errorf("a photo has not been turned upright: the losses are %v, with %v", other, err)
	}
	write("cats/1.JPG", photo.Bytes()[:99])
	refuses("1.JPG")
	write("Train/cats/1.png", drawing.Bytes())
	write("val_set/cats/1.png", drawing.Bytes())
	refuses("splits of the data")
	if os.Symlink(filepath.Join(set.Data, "dogs"), filepath.Join(set.Data, "cats", "more")) == nil {
		refuses("a link to a folder")
	}
}

func TestResNet18EqualsPyTorch(t *testing.T) {
	if testenv.Effort(true, false) {
		t.Skip("it downloads 47 MB, and so runs only with SHERD_TEST_STRICT=1")
	}
	folder, err := vision.Download("timm/resnet18.a1_in1k")
	if err != nil {
		testenv.Missing(t, "needs the hub: %v", err)
	}
	testkit.Must(t, oracle.Compare("resnet", build, folder, testkit.Device()))
	tuned := t.TempDir()
	for _, start := range []string{folder, tuned} { // with a new head, and then with that
		_, err = trainOn(1, vision.Settings{Model: start, Out: tuned, Steps: 1, Batch: 2})
		testkit.Must(t, err)
	}

	// Rounding moves a few inputs across the corners of ReLU and of a maximum, so PyTorch's float32 strays from its own
	// float64 by percents of a weight's change. Without corners the same weights and layers must agree to 0.1%.
	activate, pool = (*sherd.Tensor).GELU, (*sherd.Tensor).AvgPool
	defer func() { activate, pool = (*sherd.Tensor).ReLU, (*sherd.Tensor).MaxPool }()
	testkit.Must(t, oracle.Compare("smooth_resnet", build, folder, testkit.Device()))
}
