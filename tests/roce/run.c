/* Programs for `ibcmctl run` to start.
 *
 *   run itself IP PORT       forks a server and a client, which open librdmacm afterwards
 *   run count                counts SIGINTs until SIGTERM
 *   run terminal COMMAND...  types Ctrl-C at a command on a new terminal, then terminates it
 */
#include <pty.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))

static struct rdma_cm_id *endpoint(char **place, int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *found;
	struct ibv_qp_init_attr queues = { .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1 };
	struct rdma_cm_id *id;

	MUST(!rdma_getaddrinfo(place[0], place[1], &hints, &found));
	MUST(!rdma_create_ep(&id, found, NULL, &queues));
	return id;
}

static void serve(char **place, int listening)
{
	struct rdma_cm_id *listener = endpoint(place, RAI_PASSIVE), *id;
	static char text[16];
	struct ibv_mr *region;
	struct ibv_wc done;

	MUST(!rdma_listen(listener, 1));
	close(listening);
	MUST(!rdma_get_request(listener, &id));
	MUST((region = rdma_reg_msgs(id, text, sizeof text)));
	MUST(!rdma_post_recv(id, NULL, text, sizeof text, region));
	MUST(!rdma_accept(id, NULL));
	MUST(rdma_get_recv_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
	printf("the server got %s\n", text);
	MUST(!rdma_disconnect(id));
}

static void call(char **place, int listening)
{
	static char text[16] = "a greeting";
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	struct ibv_mr *region;

	MUST(read(listening, text, 1) == 0);
	id = endpoint(place, 0);
	MUST((region = rdma_reg_msgs(id, text, sizeof text)));
	MUST(!rdma_connect(id, NULL));
	MUST(!rdma_post_send(id, NULL, text, sizeof text, region, 0));
	MUST(!rdma_get_cm_event(id->channel, &event));
	printf("the client got %s\n", rdma_event_str(event->event));
}

static void connect_to_itself(char **place)
{
	int listening[2], status;

	MUST(!pipe(listening));
	if (!fork())
		serve(place, listening[1]), exit(0);
	close(listening[1]);
	if (!fork())
		call(place, listening[0]), exit(0);
	for (int i = 0; i < 2; i++)
		MUST(wait(&status) > 0 && status == 0);
}

static void count(void)
{
	int interrupts = 0;
	sigset_t both;

	sigemptyset(&both);
	sigaddset(&both, SIGINT);
	sigaddset(&both, SIGTERM);
	sigprocmask(SIG_BLOCK, &both, NULL);
	puts("ready");
	while (sigwaitinfo(&both, NULL) == SIGINT)
		printf("interrupt %d\n", ++interrupts);
	printf("%d in all\n", interrupts);
}

static void type_at(char **command)
{
	int terminal, status;
	pid_t child = forkpty(&terminal, NULL, NULL, NULL);
	char line[256];
	FILE *screen;

	if (!child)
		MUST(!execvp(command[0], command));
	MUST(child > 0 && (screen = fdopen(terminal, "r")));
	while (fgets(line, sizeof line, screen)) {
		fputs(line, stdout);
		/* While the command is stopped, a repeat of the signal cannot merge with the first. */
		if (strstr(line, "ready")) {
			MUST(!kill(child, SIGSTOP) && waitpid(child, &status, WUNTRACED) == child);
			MUST(write(terminal, "\3", 1) == 1);
		}
		if (strstr(line, "interrupt 1"))
			MUST(!kill(child, SIGTERM) && !kill(child, SIGCONT));
	}
	MUST(wait(&status) == child && status == 0);
}

int main(int count_of_words, char **words)
{
	MUST(count_of_words > 1);
	if (!strcmp(words[1], "itself"))
		connect_to_itself(words + 2);
	else if (!strcmp(words[1], "count"))
		count();
	else if (!strcmp(words[1], "terminal"))
		type_at(words + 2);
	else
		return 2;
	return 0;
}
