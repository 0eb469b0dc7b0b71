// Checks Colibri's evidence with Go's sumdb/note and sumdb/tlog, following docs/bundle-format.md.
// It reads one case a line, and prints "ok" or the fault for each.
package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type testCase struct {
	Key, Checkpoint, Entry, Earlier, Bundle string
	Index                                   int64
	Proof                                   []string
}

type bundleLine struct {
	Entry, Checkpoint, Statement string
	Content                      *string
	Proof                        []string
	Next                         int64
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func require(holds bool, fault string) {
	if !holds {
		panic(fault)
	}
}

func openNote(text, key string) []string {
	verifier, err := note.NewVerifier(key)
	check(err)
	opened, err := note.Open([]byte(text), note.VerifierList(verifier))
	check(err)
	return strings.Split(opened.Text, "\n")
}

func openCheckpoint(text, key string) (int64, tlog.Hash) {
	lines := openNote(text, key)
	require(strings.HasPrefix(key, lines[0]+"+"), "another origin")
	size, err := strconv.ParseInt(lines[1], 10, 64)
	check(err)
	root, err := tlog.ParseHash(lines[2])
	check(err)
	return size, root
}

func hashes(texts []string) []tlog.Hash {
	parsed := make([]tlog.Hash, len(texts))
	for i, text := range texts {
		_, err := hex.Decode(parsed[i][:], []byte(text))
		check(err)
	}
	return parsed
}

func hexHash(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func checkBundle(bundle []byte, key string) {
	var size int64
	var stack []tlog.Hash
	push := func(hash tlog.Hash, width int64) {
		for index := size / width; index%2 == 1; index /= 2 {
			hash, stack = tlog.NodeHash(stack[len(stack)-1], hash), stack[:len(stack)-1]
		}
		stack, size = append(stack, hash), size+width
	}
	lines := bytes.Split(bytes.TrimSpace(bundle), []byte("\n"))
	var checkpoint, statement string
	for _, data := range lines {
		var line bundleLine
		check(json.Unmarshal(data, &line))
		if line.Entry != "" {
			var entry struct {
				Seq          int64
				Content_hash string
			}
			check(json.Unmarshal([]byte(line.Entry), &entry))
			require(entry.Seq == size, "an event out of place")
			require(line.Content == nil || hexHash([]byte(*line.Content)) == entry.Content_hash, "other content")
			push(tlog.RecordHash([]byte(line.Entry)), 1)
		}
		for _, hash := range hashes(line.Proof) {
			width := int64(1)
			for size%(2*width) == 0 && size+2*width <= line.Next {
				width *= 2
			}
			push(hash, width)
		}
		checkpoint, statement = checkpoint+line.Checkpoint, line.Statement
	}
	root := stack[len(stack)-1]
	for i := len(stack) - 2; i >= 0; i-- {
		root = tlog.NodeHash(stack[i], root)
	}
	signedSize, signedRoot := openCheckpoint(checkpoint, key)
	require(size == signedSize && root == signedRoot, "another root")
	text := openNote(statement, key)
	var claims struct{ Sha256 string }
	check(json.Unmarshal([]byte(text[1]), &claims))
	signed := append(bytes.Join(lines[:len(lines)-1], []byte("\n")), '\n')
	require(text[0] == "colibri bundle statement" && claims.Sha256 == hexHash(signed), "other lines")
}

func judge(c testCase) (verdict interface{}) {
	defer func() {
		if verdict = recover(); verdict == nil {
			verdict = "ok"
		}
	}()
	if c.Bundle != "" {
		checkBundle([]byte(c.Bundle), c.Key)
		return
	}
	size, root := openCheckpoint(c.Checkpoint, c.Key)
	if c.Earlier != "" {
		oldSize, oldRoot := openCheckpoint(c.Earlier, c.Key)
		check(tlog.CheckTree(hashes(c.Proof), size, root, oldSize, oldRoot))
	} else {
		check(tlog.CheckRecord(hashes(c.Proof), size, root, c.Index, tlog.RecordHash([]byte(c.Entry))))
	}
	return
}

func main() {
	for input := json.NewDecoder(os.Stdin); input.More(); {
		var c testCase
		check(input.Decode(&c))
		fmt.Println(judge(c))
	}
}
