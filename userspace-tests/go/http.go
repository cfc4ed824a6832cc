// An ordinary Go HTTP server and client, built static. It knows nothing of SDP.
//
//	go-http serve ADDRESS
//	go-http post URL CLIENTS
//
// The server echoes each request's body. Each client posts a mebibyte over and over on one
// connection, and checks what comes back, until standard input ends.
package main

import (
	"bytes"
	"crypto/rand"
	"io"
	"log"
	"net/http"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func echo(response http.ResponseWriter, request *http.Request) {
	if body, err := io.ReadAll(request.Body); err == nil {
		response.Write(body)
	}
}

func post(url string, stop *atomic.Bool) {
	client := http.Client{Transport: &http.Transport{}}
	body := make([]byte, 1<<20)
	must(rand.Read(body))
	for !stop.Load() {
		response := must(client.Post(url, "application/octet-stream", bytes.NewReader(body)))
		if !bytes.Equal(must(io.ReadAll(response.Body)), body) {
			log.Fatal("the echo differs")
		}
		response.Body.Close()
	}
}

func main() {
	if os.Args[1] == "serve" {
		log.Fatal(http.ListenAndServe(os.Args[2], http.HandlerFunc(echo)))
	}
	var clients sync.WaitGroup
	var stop atomic.Bool
	for range must(strconv.Atoi(os.Args[3])) {
		clients.Add(1)
		go func() {
			defer clients.Done()
			post(os.Args[2], &stop)
		}()
	}
	must(io.ReadAll(os.Stdin))
	stop.Store(true)
	clients.Wait()
}
